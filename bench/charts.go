package main

import (
	"bytes"
	"errors"
	"fmt"
	"image/color"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"
)

const (
	chartWidth    = 620 // points, like all lengths here
	captionHeight = 26
)

// library is one or more contenders, whose names begin with its own.
type library struct {
	name  string
	color color.Color
}

// Blue and orange stay apart for the colour-blind.
var (
	blue, orange = color.RGBA{0x1f, 0x6f, 0xc4, 0xff}, color.RGBA{0xe6, 0x7e, 0x22, 0xff}
	transports   = map[string]string{"shm": "shared memory", "tcp": "TCP"}
	libraries    = []library{{us, blue}, {"Open MPI", orange}, {"MPICH", color.Gray{0x60}}, {"Gloo", color.Gray{0xb8}}}
)

// drawCharts writes ratios.svg, and allreduce.svg if any table is of that.
func drawCharts(dir string, tables []*table) error {
	tables = races(tables)
	if tables == nil {
		return errors.New("-charts needs a collective that a peer has run too")
	}
	plot.DefaultFont = font.Font{Typeface: "Liberation", Variant: "Sans"}
	plotter.DefaultFont = plot.DefaultFont
	var speeds, maps []*plot.Plot
	for _, t := range tables {
		if t.Work.Collective == "allreduce" {
			p, err := speedPanel(t)
			if err != nil {
				return err
			}
			speeds = append(speeds, p)
		}
	}
	rows := 0
	for _, transport := range []string{"shm", "tcp"} {
		if some := slices.DeleteFunc(slices.Clone(tables), func(t *table) bool { return t.Work.Transport != transport }); len(some) > 0 {
			maps = append(maps, ratioPanel(some))
			rows = max(rows, len(some))
		}
	}
	const speedCaption = "AllReduce: speed, with the fastest peer at each size as 1. Higher is better."
	const ratioCaption = "The fastest peer's time over tutti's. In orange, tutti loses. The means are geometric."
	return errors.Join(
		save(filepath.Join(dir, "allreduce.svg"), speedCaption, libraries, 150, speeds),
		save(filepath.Join(dir, "ratios.svg"), ratioCaption, nil, vg.Length(45+17*rows), maps))
}

// save lays out panels, two to a row.
func save(path, caption string, legend []library, panelHeight vg.Length, panels []*plot.Plot) error {
	if panels == nil {
		return nil
	}
	tiles := draw.Tiles{
		Cols: min(len(panels), 2), Rows: (len(panels) + 1) / 2,
		PadTop: captionHeight, PadBottom: 6, PadLeft: 6, PadRight: 6, PadX: 12, PadY: 10,
	}
	svg := vgsvg.New(chartWidth, captionHeight+panelHeight*vg.Length(tiles.Rows))
	canvas := draw.New(svg)
	canvas.SetColor(color.White) // for pages that are dark
	canvas.Fill(canvas.Path())
	style, at := centred(10), vg.Point{X: 8, Y: canvas.Max.Y - captionHeight/2}
	style.XAlign = text.XLeft
	canvas.FillText(style, at, caption)
	at.X += style.Width(caption) + 24
	for _, l := range legend {
		canvas.DrawGlyph(draw.GlyphStyle{Color: l.color, Radius: 4, Shape: draw.BoxGlyph{}}, at)
		canvas.FillText(style, at.Add(vg.Point{X: 7}), l.name)
		at.X += style.Width(l.name) + 22
	}
	for i, p := range panels {
		p.Draw(tiles.At(canvas, i%2, i/2))
	}
	var file bytes.Buffer
	if _, err := svg.WriteTo(&file); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	// Without a fallback, a reader who lacks the font gets serifs.
	return os.WriteFile(path, bytes.ReplaceAll(file.Bytes(), []byte("Liberation Sans"), []byte("Liberation Sans,Arial,sans-serif")), 0o644)
}

func centred(size vg.Length) text.Style {
	return text.Style{
		Color: color.Black, Font: font.From(plot.DefaultFont, size),
		XAlign: text.XCenter, YAlign: text.YCenter, Handler: plot.DefaultTextHandler,
	}
}

func newPanel(title string, sizes []int, more ...string) *plot.Plot {
	p := plot.New()
	p.BackgroundColor = nil
	p.Title.Text = title
	p.Title.Padding = 4
	p.Title.TextStyle.Font.Size = 10
	p.X.Tick.Label.Font.Size = 8
	p.Y.Tick.Label.Font.Size = 8
	var names []string
	for _, size := range sizes {
		names = append(names, sizeName(size))
	}
	p.NominalX(append(names, more...)...)
	p.X.Min, p.X.Max = -0.5, float64(len(sizes)+len(more))-0.5
	return p
}

// speedPanel has a bar for each library and size, from whichever of its settings was fastest there.
func speedPanel(t *table) (*plot.Plot, error) {
	const barWidth = 8
	p := newPanel(fmt.Sprintf("%s, %d ranks", transports[t.Work.Transport], t.Work.Ranks), t.Bytes)
	ratios := t.ratios(median)
	for i, library := range libraries {
		speeds := make(plotter.Values, len(t.Bytes))
		for size := range speeds {
			for _, name := range t.Names {
				if strings.HasPrefix(name, library.name) {
					speeds[size] = max(speeds[size], ratios[size]*median(t.Microseconds[us][size])/median(t.Microseconds[name][size]))
				}
			}
		}
		bars, err := plotter.NewBarChart(speeds, barWidth)
		if err != nil {
			return nil, err
		}
		bars.Color = library.color
		bars.LineStyle.Width = 0
		bars.Offset = barWidth * (vg.Length(i) - 1.5)
		p.Add(bars)
	}
	p.Add(painter(func(c draw.Canvas, p *plot.Plot) {
		x, y := p.Transforms(&c)
		c.StrokeLine2(draw.LineStyle{Color: color.Gray{0x60}, Width: 0.4, Dashes: []vg.Length{2, 2}}, c.Min.X, y(1), c.Max.X, y(1))
		for size, ratio := range ratios {
			c.FillText(centred(8), vg.Point{X: x(float64(size)) - 1.5*barWidth, Y: y(max(ratio, 1)) + 6}, fmt.Sprintf("%.2f", ratio))
		}
	}))
	p.Y.Max *= 1.15
	return p, nil
}

// ratioPanel has a row of shaded numbers for each table.
func ratioPanel(tables []*table) *plot.Plot {
	p := newPanel(transports[tables[0].Work.Transport]+", by operation and ranks", tables[0].Bytes, "mean")
	slices.Reverse(tables)
	var names []string
	for _, t := range tables {
		names = append(names, fmt.Sprintf("%s, %d ", titles[t.Work.Collective], t.Work.Ranks))
	}
	p.NominalY(names...)
	p.X.Tick.Label.Font.Size = 7
	p.X.Padding, p.Y.Padding = 2, 0
	p.Y.Min, p.Y.Max = -0.5, float64(len(tables))-0.5
	p.Add(painter(func(c draw.Canvas, p *plot.Plot) {
		x, y := p.Transforms(&c)
		for row, t := range tables {
			ratios := t.ratios(median)
			for column, ratio := range append(ratios, geometricMean(ratios)) {
				i, j := float64(column), float64(row)
				cell := vg.Rectangle{Min: vg.Point{X: x(i - 0.48), Y: y(j - 0.47)}, Max: vg.Point{X: x(i + 0.48), Y: y(j + 0.47)}}
				c.SetColor(shade(ratio))
				c.Fill(cell.Path())
				c.FillText(centred(8), vg.Point{X: x(i), Y: y(j)}, fmt.Sprintf("%.2f", ratio))
			}
		}
	}))
	return p
}

// shade returns the colour for a ratio. Blue deepens with tutti's lead, up to fourfold. Even a slight loss shows as
// orange.
func shade(ratio float64) color.Color {
	full, depth := blue, 0.04+0.56*min(math.Log2(ratio)/2, 1)
	if ratio < 0.995 {
		full, depth = orange, 0.25+0.65*min(-math.Log2(ratio), 1)
	}
	mix := func(part uint8) uint8 { return uint8(255 - depth*float64(255-part)) }
	return color.RGBA{mix(full.R), mix(full.G), mix(full.B), 0xff}
}

type painter func(draw.Canvas, *plot.Plot)

func (f painter) Plot(c draw.Canvas, p *plot.Plot) { f(c, p) }
