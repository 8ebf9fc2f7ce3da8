package kind

import "testing"

func TestASetIsWrittenAsItIsParsed(t *testing.T) {
	for _, k := range All.Kinds() {
		if s, err := ParseSet([]string{k.String()}); err != nil || s != SetOf(k) || s.String() != k.String() {
			t.Errorf("%v came back as %v, with %v", k, s, err)
		}
	}
	if s, err := ParseSet([]string{"tcp", "shm", "tcp"}); err != nil || s.String() != "shm,tcp" {
		t.Errorf("got %v, %v", s, err)
	}
	for _, names := range [][]string{nil, {""}, {"tcp", "udp"}} {
		if s, err := ParseSet(names); err == nil {
			t.Errorf("%q was read as %v", names, s)
		}
	}
}
