package tutti_test

import (
	"math"
	"slices"
	"testing"

	"github.com/tutti-ccl/tutti"
)

// reduceColumn reduces a column of one value per rank, which fills a whole buffer so that vector kernels see it too.
func reduceColumn[E tutti.Element](t *testing.T, g group, r tutti.Reduction, want E, column []E) {
	t.Helper()
	ctx := bounded(t)
	for _, count := range []int{1, 1, 301} {
		must(t, g.each(func(c *tutti.Comm) error {
			data := slices.Repeat(column[c.Rank():c.Rank()+1], count)
			err := c.Do(ctx, tutti.AllReduce(tutti.BufferOf(data), tutti.BufferOf(data), r))
			if i := slices.IndexFunc(data, func(x E) bool { return x != want }); err == nil && i >= 0 {
				t.Errorf("%v of %T%v: element %d of %d is %v, want %v", r, column, column, i, count, data[i], want)
			}
			return err
		})...)
	}
}

func TestNumbersAtTheirLimits(t *testing.T) {
	f16, bf16, e4m3 := tutti.ToFloat16, tutti.ToBFloat16, tutti.ToFloat8E4M3
	const big = math.MaxFloat32
	overEachTransport(t, func(t *testing.T, l layout) {
		g := l.start(t)
		// Rounded after each addition, the ones would be lost.
		reduceColumn(t, g, tutti.Sum, bf16(258), []tutti.BFloat16{bf16(1), bf16(256), bf16(1)})
		reduceColumn(t, g, tutti.Avg, f16(65504), []tutti.Float16{f16(65504), f16(65504), f16(65504)})
		reduceColumn(t, g, tutti.Avg, float32(big), []float32{big, big, big})
		reduceColumn(t, g, tutti.Avg, int8(127), []int8{127, 127, 127})
		reduceColumn(t, g, tutti.Avg, -1, []int{-2, -2, -1})
		reduceColumn(t, g, tutti.Sum, uint8(44), []uint8{100, 100, 100})
		reduceColumn(t, g, tutti.Sum, e4m3(448), []tutti.Float8E4M3{e4m3(448), e4m3(448), e4m3(448)})
		reduceColumn(t, g, tutti.Max, tutti.Float16(0x7e00), []tutti.Float16{f16(1), 0xfc01, f16(2)})
		reduceColumn(t, g, tutti.ScaledSum(0.5), 3.0, []float64{1, 2, 3})
	})
}

func TestReproducibleBitsDependOnNeitherSizeNorTransportNorLayout(t *testing.T) {
	const ranks, count = 6, 50_001
	random := seeded(t)
	inputs, want := make([][]float32, ranks), make([]float32, count)
	for rank := range inputs {
		for i := range count {
			inputs[rank] = append(inputs[rank], float32(math.Ldexp(random.NormFloat64(), random.IntN(20))))
			want[i] += inputs[rank][i]
		}
	}
	for _, l := range []layout{"aaaaaa", "abcdef", "babbac"} {
		for _, algorithm := range []string{"auto", "tree", "grid"} {
			ctx, g := bounded(t), l.start(t, tutti.WithReproducible(true), tutti.WithAlgorithm(algorithm))
			must(t, g.each(func(c *tutti.Comm) error {
				for _, n := range []int{5, 5, 999, count} {
					all, own := make([]float32, n), make([]float32, n/ranks)
					src := inputs[c.Rank()]
					if err := c.Do(ctx, tutti.AllReduce(all, src[:n], tutti.Sum), tutti.ReduceScatter(own, src[:len(own)*ranks], tutti.Sum)); err != nil {
						return err
					}
					if !slices.Equal(all, want[:n]) || !slices.Equal(own, want[c.Rank()*len(own):][:len(own)]) {
						t.Errorf("%s, %s, %d elements: rank %d did not get the sum in rank order", l, algorithm, n, c.Rank())
					}
				}
				return nil
			})...)
		}
	}
}
