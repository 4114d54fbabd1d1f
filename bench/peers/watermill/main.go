// Watermill's forwarder as an outbox contestant. Any error ends the process, and so fails the run.
package main

import (
	"bufio"
	"fmt"
	"os"
	"runtime/debug"
)

func main() {
	// Memory is traded for speed.
	debug.SetGCPercent(400)
	var box *outbox
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		switch next := parseJob(input.Text()); next.step {
		case "open":
			box = open(next)
		case "write":
			box.write(next)
		case "relay":
			box.relay()
		case "close":
			box.close()
		default:
			panic("no step " + next.step)
		}
		fmt.Println("done")
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
