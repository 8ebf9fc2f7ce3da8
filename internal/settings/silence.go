package settings

import "time"

// Killing a job is worse than waiting for it, unless the job can repair itself.
// So the silence limit has two defaults, and a limit that the user sets replaces both.
const (
	// FixedSilence is the default for a job that cannot repair itself. It is NCCL's timeout in PyTorch.
	FixedSilence = 10 * time.Minute
	// RepairableSilence is the default for an elastic group, a transfer agent, and a program that calls Agree or Repair.
	RepairableSilence = 10 * time.Second
	// suspectAfter is the silence after which a peer is suspected, which is only a warning.
	suspectAfter = 3 * time.Second
)

// Elastic is the option that is no setting, but marks an elastic group's communicator as repairable and transactional.
// A child that a step makes is only repairable, since the step's vote would not notice its failure.
var Elastic = Option{given: Given{Setting: elastic}}

var elastic = &Setting{Option: "Option"}

// AssumeRepairable gives the silence limit the default of a job that can repair itself, unless the user has set it.
func (v *Values) AssumeRepairable() {
	v.Repairable = true
	if !v.SilenceIsSet {
		v.Silence = RepairableSilence
	}
}

// Suspicion returns the silence after which a peer is suspected. It is also the unit of
// every wait that must not grow with the silence limit, such as that for one dial.
func (v *Values) Suspicion() time.Duration { return min(v.Silence, suspectAfter) }

func parseSilence(v *Values, text string) error {
	v.SilenceIsSet = true
	return parseDuration(&v.Silence, text, 10*time.Millisecond)
}

// RepairableLimit returns the silence limit that holds once the job has shown that it can repair itself.
func (v *Values) RepairableLimit() time.Duration {
	if v.SilenceIsSet {
		return v.Silence
	}
	return RepairableSilence
}

// Retry returns the time between attempts to connect that get no answer. It is short enough
// that an outage of four fifths of the silence limit leaves time to connect again.
func (v *Values) Retry() time.Duration { return min(v.RepairableLimit()/16, time.Second) }
