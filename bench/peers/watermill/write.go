package main

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
)

func (o *outbox) write(j job) {
	var writers sync.WaitGroup
	for writer := range j.writers {
		var numbers []int
		for number := writer; number < j.count; number += j.writers {
			numbers = append(numbers, number)
		}
		writers.Go(func() {
			pace := time.Tick(j.pace)
			for stamps := range slices.Chunk(numbers, j.batch) {
				if j.pace > 0 {
					<-pace
					stamps = []int{int(time.Now().UnixMicro())}
				}
				o.commit(j, stamps)
			}
		})
	}
	writers.Wait()
}

func (o *outbox) commit(j job, stamps []int) {
	tx := must(sql.BeginnerFromPgx(o.writers).BeginTx(context.Background(), nil))
	rows := must(sql.NewPublisher(tx, sql.PublisherConfig{SchemaAdapter: o.schema}, logger))
	for _, stamp := range stamps {
		to := forwarder.PublisherConfig{ForwarderTopic: topic(stamp % len(o.forwarders))}
		sent := message.NewMessage(watermill.NewUUID(), j.body(stamp))
		check(forwarder.NewPublisher(rows, to).Publish(j.queue, sent))
	}
	check(tx.Commit())
}
