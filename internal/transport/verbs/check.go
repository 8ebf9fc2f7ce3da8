package verbs

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/topo"
)

// Present returns nil if there is a port that could be used, even if none is up now.
func (c *Config) Present() error {
	if ports, err := c.scan(); ports == nil {
		return err
	}
	return nil
}

// Check opens a rail on each port that is up, and returns what stands in the way of each, if anything. It sends nothing.
func (c *Config) Check() (ports []Port, troubles []error, err error) {
	if ports, err = c.scan(); err != nil {
		return nil, nil, err
	}
	ports = slices.DeleteFunc(ports, func(p Port) bool { return !p.isUp() })
	provider := &Provider{Config: *c, MaxInFlight: minInFlight}
	defer provider.Close()
	for i := range ports {
		s, err := provider.newStream(maxRing, ports[i].Gbps)
		if err == nil {
			var r *rail
			if r, err = s.openRail(&ports[i], 0, nil); err == nil {
				r.close()
			}
			s.Close()
		}
		troubles = append(troubles, err)
	}
	return ports, troubles, nil
}

// Down says what is wrong with each port that Check leaves out because it is not up.
func (c *Config) Down() (reasons []string) {
	ports, _ := c.scan() // Check reports the error
	for _, p := range ports {
		if !p.isUp() {
			reasons = append(reasons, p.Name+" "+p.down.Error())
		}
	}
	return reasons
}

// Usable returns nil if Check finds a port with nothing in its way.
func (c *Config) Usable() error {
	_, troubles, err := c.Check()
	if err != nil || slices.Contains(troubles, nil) {
		return err
	}
	return troubles[0]
}

// Taken returns the names of the ports that a rank would take now, and why. There are none if no port is up.
func (c *Config) Taken(claim topo.Claim) (names []string, why string) {
	ports, _ := c.scan() // Check reports the error
	assignment := c.assign(claim, ports)
	for _, i := range assignment.Taken {
		names = append(names, ports[i].Name)
	}
	return names, assignment.Why
}
