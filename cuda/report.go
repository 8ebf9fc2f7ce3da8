package cuda

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/scrub"
)

// Backend is where buffers live and kernels run. Its values are stable.
type Backend string

// The back ends.
const (
	CPU  Backend = "cpu"
	CUDA Backend = "cuda"
)

// Reason is why the GPU is not used, or a call on it failed. Its values are stable.
type Reason string

// The reasons.
const (
	FeatureNotBuilt                 Reason = "cuda_feature_not_built"
	DriverRuntimeFailure            Reason = "driver_runtime_failure"
	DeviceUnavailable               Reason = "device_unavailable"
	UnsupportedHardware             Reason = "unsupported_hardware"
	KernelSpecializationUnavailable Reason = "kernel_specialization_unavailable"
	InvalidInput                    Reason = "invalid_input"
)

// KernelState is what became of a family of kernels. Its values are stable, and any other counts as not tried.
type KernelState string

// The states.
const (
	NotTried KernelState = "not_tried"
	Loaded   KernelState = "loaded"
	Failed   KernelState = "failed"
)

// Kernels has the state of each family.
type Kernels struct {
	Reduce KernelState `json:"reduce"`
	Scale  KernelState `json:"scale"` // and convert
	Copy   KernelState `json:"copy"`
	Blocks KernelState `json:"blocks"` // gather and scatter
}

func (k *Kernels) of(f gpu.Family) *KernelState {
	return [gpu.Families]*KernelState{&k.Reduce, &k.Scale, &k.Copy, &k.Blocks}[f]
}

// Facts are what a probe has seen.
type Facts struct {
	Built           bool    `json:"built"`
	DriverUsable    bool    `json:"driver_usable"`
	DevicePresent   bool    `json:"device_present"`
	Device          string  `json:"device,omitempty"`   // its name
	Capability      int     `json:"compute_capability"` // 90 for 9.0; 0 if the query failed
	KernelsEmbedded bool    `json:"kernels_embedded"`
	Kernels         Kernels `json:"kernels"`
	StreamFailed    bool    `json:"stream_failed"` // after all families had loaded
	Detail          string  `json:"detail,omitempty"`
}

// Report is a choice of back end.
type Report struct {
	Backend  Backend `json:"selected_backend"`
	Fallback *Error  `json:"fallback"` // nil if that is CUDA
	Facts    Facts   `json:"facts"`
}

// Error records why the GPU is not used, or why a call on it failed. Its detail is safe to paste.
type Error struct {
	Reason  Reason  `json:"reason"`
	Backend Backend `json:"backend"`
	Detail  string  `json:"detail"`
}

func (e *Error) Error() string { return fmt.Sprintf("cuda: %s: %s", e.Reason, e.Detail) }

// Is makes [InvalidInput] a [tutti.ErrInvalidArgument].
func (e *Error) Is(target error) bool {
	return e.Reason == InvalidInput && target == tutti.ErrInvalidArgument
}

// Assess turns facts into a report. It looks at nothing else, but for [MinCapability].
func Assess(f Facts) Report {
	f.Detail, f.Device = Sanitize(f.Detail), Sanitize(f.Device)
	reason, words := obstacle(&f)
	if reason == "" {
		return Report{CUDA, nil, f}
	}
	if f.Detail != "" {
		words += ": " + f.Detail
	}
	return Report{CPU, &Error{reason, CPU, words}, f}
}

// obstacle returns the first reason why the GPU cannot be used, and a sentence about it, or two empty strings.
func obstacle(f *Facts) (Reason, string) {
	var missing []string
	for family := range gpu.Families {
		if state := *f.Kernels.of(family); state != Loaded {
			missing = append(missing, fmt.Sprintf("%v (%s)", family, cmp.Or(state, NotTried)))
		}
	}
	switch {
	case !f.Built:
		return FeatureNotBuilt, "this program was built with the tag nocuda"
	case !f.DriverUsable:
		return DriverRuntimeFailure, "the driver is missing or failing"
	case !f.DevicePresent:
		return DeviceUnavailable, "there is no such device"
	case f.Capability <= 0:
		return DriverRuntimeFailure, "the device's compute capability is unknown"
	case f.Capability < MinCapability():
		return UnsupportedHardware, fmt.Sprintf("the device is sm_%d, and the kernels need sm_%d", f.Capability, MinCapability())
	case !f.KernelsEmbedded:
		return FeatureNotBuilt, "this program has no kernels"
	case missing != nil:
		return KernelSpecializationUnavailable, "kernels are not loaded for " + strings.Join(missing, ", ")
	case f.StreamFailed:
		return DriverRuntimeFailure, "a stream failed"
	}
	return "", ""
}

// MinCapability returns the compute capability that the embedded kernels need, as 70 for 7.0, or 0 if there are none.
func MinCapability() int { return minCapability() }

var minCapability = sync.OnceValue(func() (floor int) {
	for family := range gpu.Families {
		if target := regexp.MustCompile(`(?m)^\.target sm_(\d+)`).FindSubmatch(ptx(family)); target != nil {
			needs, _ := strconv.Atoi(string(target[1]))
			floor = max(floor, needs)
		}
	}
	return floor
})

// Sanitize makes a diagnostic safe to paste: paths become <path>, and the values of secrets <redacted>. It takes linear time.
func Sanitize(text string) string { return scrub.Text(text) }
