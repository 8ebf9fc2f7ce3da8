package tutti_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/elem"
)

// quantizedCase is one quantised call on all ranks.
type quantizedCase struct {
	layout   layout
	bits     int
	scatters bool
	feedback bool
	inPlace  bool
	format   *elem.Format // nil for float32
	op       string
	count    int         // in each rank's result
	inputs   [][]float32 // by rank
}

func (q *quantizedCase) String() string {
	return fmt.Sprintf("%s of %d on %s: %d bits, scatters %v, feedback %v, in place %v, format %v",
		q.op, q.count, q.layout, q.bits, q.scatters, q.feedback, q.inPlace, q.format)
}

// reduction returns a rank's reduction, and the weight that this gives its input.
func (q *quantizedCase) reduction(rank int) (tutti.Reduction, float64) {
	switch q.op {
	case "Avg":
		return tutti.Avg, 1 / float64(len(q.layout))
	case "ScaledSum":
		return tutti.ScaledSum(float64(rank) + 0.5), float64(rank) + 0.5
	}
	return tutti.Sum, 1
}

func randomQuantizedCase(l layout, random *rand.Rand) *quantizedCase {
	q := &quantizedCase{
		layout: l, bits: 4 << random.IntN(2), scatters: random.IntN(2) == 0, count: random.IntN(2 << random.IntN(17)),
		format: []*elem.Format{nil, nil, elem.BF16, elem.F16}[random.IntN(4)], op: []string{"Sum", "Avg", "ScaledSum"}[random.IntN(3)],
	}
	q.feedback = q.op != "ScaledSum" && random.IntN(2) == 0
	q.inPlace = !q.feedback && random.IntN(2) == 0
	length := q.count
	if q.scatters {
		length *= len(l)
	}
	specials := []float32{float32(math.Inf(1)), float32(math.Inf(-1)), float32(math.NaN()), 0}
	for range l {
		input, magnitude := make([]float32, length), 1.0
		for i := range input {
			if random.IntN(40) == 0 {
				magnitude = math.Exp2(float64(random.IntN(14) - 7))
			}
			input[i] = float32(random.NormFloat64() * magnitude)
			if random.IntN(500) == 0 {
				input[i] = specials[random.IntN(len(specials))]
			}
			if q.format != nil {
				input[i] = q.format.Widen(q.format.Round(input[i]))
			}
		}
		q.inputs = append(q.inputs, input)
	}
	return q
}

// run makes the call on one rank, and returns its result and what it has left in its source.
func (q *quantizedCase) run(t *testing.T, c *tutti.Comm) (result, source []float32, err error) {
	switch q.format {
	case elem.BF16:
		return runQuantized(t, c, q, tutti.ToBFloat16, tutti.BFloat16.Float32)
	case elem.F16:
		return runQuantized(t, c, q, tutti.ToFloat16, tutti.Float16.Float32)
	}
	same := func(x float32) float32 { return x }
	return runQuantized(t, c, q, same, same)
}

func converted[From, To any](list []From, convert func(From) To) []To {
	out := make([]To, len(list))
	for i, x := range list {
		out[i] = convert(x)
	}
	return out
}

func runQuantized[E tutti.Element](
	t *testing.T, c *tutti.Comm, q *quantizedCase, narrow func(float32) E, widen func(E) float32,
) (result, source []float32, err error) {
	src, dst := converted(q.inputs[c.Rank()], narrow), make([]E, q.count)
	if q.inPlace {
		dst = src[q.start(c.Rank()):][:q.count]
	}
	reduction, _ := q.reduction(c.Rank())
	op := tutti.AllReduce(tutti.BufferOf(dst), tutti.BufferOf(src), reduction)
	if q.scatters {
		op = tutti.ReduceScatter(tutti.BufferOf(dst), tutti.BufferOf(src), reduction)
	}
	op = op.Quantized(q.bits)
	if q.feedback {
		op = op.WithErrorFeedback()
	}
	err = c.Do(bounded(t), op)
	return converted(dst, widen), converted(src, widen), err
}

// start returns the position in the sources of a rank's first result.
func (q *quantizedCase) start(rank int) int {
	if q.scatters {
		return rank * q.count
	}
	return 0
}

// exact returns the exact results of one block, and the bound on their error that the docs give.
func (q *quantizedCase) exact(from, to int) (results []float64, bound, largest float64) {
	results = make([]float64, to-from)
	sums := map[rune][]float64{}
	for rank, host := range q.layout {
		if sums[host] == nil {
			sums[host] = make([]float64, to-from)
		}
		_, weight := q.reduction(rank)
		for i, x := range q.inputs[rank][from:to] {
			sums[host][i] += weight * float64(x)
			results[i] += weight * float64(x)
			if isFinite(float64(x)) {
				largest = max(largest, math.Abs(weight*float64(x)))
			}
		}
	}
	if len(sums) == 1 {
		return results, 0, largest
	}
	for _, sum := range sums {
		bound += q.halfStep(sum, 0)
	}
	if !q.scatters {
		bound += q.halfStep(results, bound) // the owner's sum has the hosts' errors in it
	}
	return results, 1.01 * bound, largest
}

// halfStep returns M/2L for a block whose values may be larger by slack.
func (q *quantizedCase) halfStep(block []float64, slack float64) float64 {
	largestCode, largest := float64(int(1)<<(q.bits-1)-1), 0.0
	if slices.ContainsFunc(block, func(x float64) bool { return !isFinite(x) }) {
		largestCode--
	}
	for _, x := range block {
		if isFinite(x) {
			largest = max(largest, math.Abs(x))
		}
	}
	return (largest + slack) / (2 * largestCode)
}

func isFinite(x float64) bool { return x-x == 0 }

// check compares one rank's result with the exact one.
func (q *quantizedCase) check(rank int, result []float32, sources [][]float32) error {
	precision := map[*elem.Format]float64{nil: 0x1p-21, elem.BF16: 0x1p-8, elem.F16: 0x1p-11}[q.format]
	for at := 0; at < q.count; at += 32 {
		from := q.start(rank) + at
		exact, bound, largest := q.exact(from, from+min(32, q.count-at))
		rounding := precision*(float64(len(q.layout))*largest+bound) + 0x1p-23
		for i, want := range exact {
			got := float64(result[at+i])
			if !isFinite(want) {
				if got != want && !(math.IsNaN(got) && math.IsNaN(want)) {
					return fmt.Errorf("element %d of rank %d is %v, want %v", at+i, rank, got, want)
				}
				continue
			}
			if !(math.Abs(got-want) <= bound+rounding) {
				return fmt.Errorf("element %d of rank %d is %v, want %v within %v", at+i, rank, got, want, bound+rounding)
			}
			if !q.feedback {
				continue
			}
			for from, source := range sources {
				_, weight := q.reduction(from)
				got += weight * float64(source[q.start(rank)+at+i])
			}
			if !(math.Abs(got-want) <= 3*rounding) {
				return fmt.Errorf("element %d of rank %d and its residuals make %v, want %v", at+i, rank, got, want)
			}
		}
	}
	return nil
}

func sameBits(a, b []float32) bool {
	return slices.Equal(converted(a, math.Float32bits), converted(b, math.Float32bits))
}

// results runs the case on all ranks, checks it, and returns each rank's result.
func (q *quantizedCase) results(t *testing.T, g group) [][]float32 {
	t.Helper()
	results, sources := make([][]float32, len(g)), make([][]float32, len(g))
	must(t, g.each(func(c *tutti.Comm) (err error) {
		results[c.Rank()], sources[c.Rank()], err = q.run(t, c)
		return err
	})...)
	for rank, result := range results {
		switch {
		case !q.scatters && !sameBits(result, results[0]):
			t.Fatalf("%v: ranks 0 and %d get different bits", q, rank)
		case !q.feedback && !q.inPlace && !sameBits(sources[rank], q.inputs[rank]):
			t.Fatalf("%v: the source of rank %d has changed", q, rank)
		case q.feedback && slices.ContainsFunc(sources[rank], func(x float32) bool { return !isFinite(float64(x)) }):
			t.Fatalf("%v: a residual of rank %d is not finite", q, rank)
		case q.scatters || rank == 0:
			if err := q.check(rank, result, sources); err != nil {
				t.Fatalf("%v: %v", q, err)
			}
		}
	}
	return results
}

func TestQuantizedErrorIsBounded(t *testing.T) {
	for seed, l := range []layout{"a", "aaa", "ab", "abcde", "aabb", "abbab"} {
		t.Run(string(l), func(t *testing.T) {
			random := rand.New(rand.NewPCG(uint64(seed), 0))
			g, chunked := l.start(t), l.start(t, tutti.WithChunkSize(4096))
			for i := 0; i < 4 || i < 30 && !testing.Short(); i++ {
				q := randomQuantizedCase(l, random)
				if !slices.EqualFunc(q.results(t, g), q.results(t, chunked), sameBits) {
					t.Fatalf("%v: the bits depend on the chunks", q)
				}
			}
		})
	}
}

func TestReproducibleQuantizedBitsDoNotDependOnTheLayout(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 0))
	groups := converted([]layout{"abc", "aab", "aaa"}, func(l layout) group { return l.start(t, tutti.WithReproducible(true)) })
	for range 10 {
		q := randomQuantizedCase("abc", random)
		first := q.results(t, groups[0])
		for _, g := range groups[1:] {
			if !slices.EqualFunc(first, q.results(t, g), sameBits) {
				t.Fatalf("%v: the bits depend on the layout", q)
			}
		}
	}
}

// A value that 4 bits always round to zero still arrives over time, with error feedback.
func TestErrorFeedbackDeliversSmallValues(t *testing.T) {
	const steps, small = 200, 0.01
	for _, feedback := range []bool{false, true} {
		must(t, layout("aabc").start(t).each(func(c *tutti.Comm) error {
			var total float32
			pending, mean := make([]float32, 32), make([]float32, 32)
			for range steps {
				op := tutti.AllReduce(mean, pending, tutti.Avg).Quantized(4)
				if feedback {
					op = op.WithErrorFeedback()
				} else {
					clear(pending)
				}
				pending[0]++
				pending[1] += small
				if err := c.Do(bounded(t), op); err != nil {
					return err
				}
				total += mean[1]
			}
			if feedback && math.Abs(float64(total)-steps*small) > 0.2 || !feedback && total != 0 {
				return fmt.Errorf("with feedback %v, %v of %v has arrived", feedback, total, steps*small)
			}
			return nil
		})...)
	}
}

func TestRanksThatQuantizeDifferentlyMismatch(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		for _, odd := range []func(tutti.Op) tutti.Op{
			func(op tutti.Op) tutti.Op { return op },
			func(op tutti.Op) tutti.Op { return op.Quantized(4) },
			func(op tutti.Op) tutti.Op { return op.Quantized(8).WithErrorFeedback() },
		} {
			for _, err := range l.start(t).each(func(c *tutti.Comm) error {
				op := tutti.AllReduce(make([]float32, 1000), make([]float32, 1000), tutti.Sum)
				if c.Rank() == 1 {
					return c.Do(bounded(t), odd(op))
				}
				return c.Do(bounded(t), op.Quantized(8))
			}) {
				expect(t, err, tutti.ErrMismatch, "quantised to 8 bits")
			}
		}
	})
}

func TestBadQuantizationsAreRefused(t *testing.T) {
	g := layout("a").start(t)
	x, y := make([]float32, 4), make([]float32, 4)
	sum := tutti.AllReduce(x, y, tutti.Sum)
	for _, c := range []struct {
		word string
		ops  []tutti.Op
	}{
		{"8 or 4 bits", []tutti.Op{sum.Quantized(0)}},
		{"8 or 4 bits", []tutti.Op{sum.Quantized(16)}},
		{"8 or 4 bits", []tutti.Op{sum.Quantized(256 + 8)}},
		{"only to a quantised", []tutti.Op{sum.WithErrorFeedback()}},
		{"only AllReduce and ReduceScatter", []tutti.Op{tutti.Reduce(x, y, tutti.Sum, 0).Quantized(8)}},
		{"only AllReduce and ReduceScatter", []tutti.Op{tutti.Send(x, 0, 0).Quantized(8)}},
		{"not float64", []tutti.Op{tutti.AllReduce([]float64{0}, []float64{0}, tutti.Sum).Quantized(8)}},
		{"not Max", []tutti.Op{tutti.AllReduce(x, y, tutti.Max).Quantized(8)}},
		{"only to Sum and Avg", []tutti.Op{tutti.AllReduce(x, y, tutti.ScaledSum(2)).Quantized(8).WithErrorFeedback()}},
		{"must not overlap", []tutti.Op{tutti.AllReduce(x, x, tutti.Sum).Quantized(8).WithErrorFeedback()}},
		{"shares a buffer", []tutti.Op{sum.Quantized(8).WithErrorFeedback(), tutti.Send(y, 0, 0)}},
	} {
		expect(t, g[0].Do(bounded(t), c.ops...), tutti.ErrInvalidArgument, c.word)
	}
	g.mustWork(t)
}
