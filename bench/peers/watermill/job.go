package main

import (
	"bytes"
	"fmt"
	"net/url"
	"strconv"
	"time"
)

// job has the fields of contest::Job that this contestant uses.
type job struct {
	step, variant, brokerURL, storeURL, queue string
	count, bodySize, writers, batch           int
	pace                                      time.Duration
	backlog                                   bool
}

func parseJob(line string) job {
	fields := must(url.ParseQuery(line))
	number := func(name string) int { return must(strconv.Atoi(fields.Get(name))) }
	if number("delay_ms") != 0 {
		panic("scheduled sends are not written")
	}
	return job{
		step:      fields.Get("step"),
		variant:   fields.Get("variant"),
		brokerURL: fields.Get("url"),
		storeURL:  fields.Get("store_url"),
		queue:     fields.Get("queue"),
		count:     number("count"),
		bodySize:  number("body_size"),
		writers:   number("concurrency"),
		batch:     number("batch"),
		pace:      time.Duration(number("wait_ms")) * time.Millisecond,
		backlog:   fields.Get("work") == "backlog",
	}
}

func (j job) body(stamp int) []byte {
	body := bytes.Repeat([]byte("x"), j.bodySize)
	copy(body, fmt.Sprintf("%016d", stamp))
	return body
}
