package settings

import (
	"fmt"
	"strconv"
	"strings"
)

// The largest values of a queue pair's timeout and retry count, which have 5 and 3 bits.
const (
	MaxRDMATimeout = 31
	MaxRDMARetries = 7
)

// maxPKeyIndex tells an index from a key. A table usually has 128 entries or fewer, and the key of a full member is above 0x8000.
const maxPKeyIndex = 1023

const pkeyTable = "/sys/class/infiniband/DEVICE/ports/PORT/pkeys"

// parseField reads an attribute of a queue pair in decimal, or in hexadecimal after 0x. A leading zero does not mean octal.
func parseField(v *int, text string, most int) error {
	if digits, isHex := strings.CutPrefix(strings.ToLower(text), "0x"); isHex {
		if number, err := strconv.ParseUint(digits, 16, 32); err == nil {
			text = strconv.FormatUint(number, 10)
		}
	}
	return parseInt(v, text, 0, most)
}

func parsePKeyIndex(v *Values, text string) error {
	if parseField(&v.RDMAPKeyIndex, text, maxPKeyIndex) != nil {
		return fmt.Errorf("want the index of a partition key, from 0 to %d, and not the key itself: "+
			"the index is the name of the file that holds the key, in the port's directory pkeys in sysfs", maxPKeyIndex)
	}
	return nil
}

func parseRDMATimeout(v *Values, text string) error {
	if parseField(&v.RDMATimeout, text, MaxRDMATimeout) != nil {
		return fmt.Errorf("want an exponent n from 1 to %d, and not a duration: "+
			"the timeout is 4.096 µs × 2^n, so 20 is 4.3 s and 23 is 34 s; 0 means no timeout", MaxRDMATimeout)
	}
	return nil
}
