package main

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
)

// The demo trains a network with one hidden layer to tell a ring of points from those around and within it.
const (
	hidden    = 24
	weights   = 4*hidden + 1 // for each unit two in, a bias and one out; and the output's bias
	batchSize = 240
)

type model struct{ Weights, Momentum [weights]float64 }

// gradient has the loss after the weights' derivatives.
type gradient [weights + 1]float64

func newModel() *model {
	m, random := new(model), rand.New(rand.NewPCG(0, 0))
	for i := range m.Weights {
		m.Weights[i] = random.NormFloat64() / 2
	}
	return m
}

func (m *model) MarshalBinary() ([]byte, error) { return binary.Append(nil, binary.LittleEndian, m) }

func (m *model) UnmarshalBinary(data []byte) error {
	_, err := binary.Decode(data, binary.LittleEndian, m)
	return err
}

// share returns one rank's part of a step's gradient. The batch depends on the
// step alone, so the parts add up to the same whatever the number of ranks.
func (m *model) share(step uint64, rank, ranks int) (g gradient) {
	random := rand.New(rand.NewPCG(step, 1))
	for sample := range batchSize {
		x, y := 4*random.Float64()-2, 4*random.Float64()-2
		if sample%ranks == rank {
			m.backpropagate(&g, x, y, math.Abs(math.Hypot(x, y)-1.2) < 0.5)
		}
	}
	return g
}

func (m *model) backpropagate(g *gradient, x, y float64, inRing bool) {
	var active [hidden]float64
	score := m.Weights[weights-1]
	for unit := range hidden {
		w := m.Weights[4*unit:]
		active[unit] = math.Tanh(w[0]*x + w[1]*y + w[2])
		score += w[3] * active[unit]
	}
	sign := 1.0
	if inRing {
		sign = -1
	}
	g[weights] += math.Log1p(math.Exp(sign*score)) / batchSize
	slope := sign / (1 + math.Exp(-sign*score)) / batchSize
	g[weights-1] += slope
	for unit, a := range active {
		inner := slope * m.Weights[4*unit+3] * (1 - a*a)
		for i, derivative := range [...]float64{inner * x, inner * y, inner, slope * a} {
			g[4*unit+i] += derivative
		}
	}
}

func (m *model) descend(g *gradient) {
	for i := range m.Weights {
		m.Momentum[i] = 0.9*m.Momentum[i] + g[i]
		m.Weights[i] -= 0.2 * m.Momentum[i]
	}
}
