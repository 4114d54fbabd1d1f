package main

import (
	"context"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/jackc/pgx/v5/pgxpool"
)

var logger = watermill.NopLogger{}

// outbox has a topic, and so a table, for each forwarder.
type outbox struct {
	writers    *pgxpool.Pool
	schema     sql.DefaultPostgreSQLSchema
	broker     *amqp.Publisher
	forwarders []*forwarder.Forwarder
}

type tuning struct {
	forwarders, batch int
	poll              time.Duration
}

func tune(j job) tuning {
	switch j.variant {
	case "1-forwarder":
		return tuning{forwarders: 1, batch: 1000, poll: time.Millisecond}
	case "16-forwarders":
		return tuning{forwarders: 16, batch: 1000, poll: 50 * time.Millisecond}
	}
	panic("no variant " + j.variant)
}

func open(j job) *outbox {
	tuned := tune(j)
	config := amqp.NewDurableQueueConfig(j.brokerURL)
	config.Publish.ConfirmDelivery = true
	// Without a pool, each message opens a channel.
	config.Publish.ChannelPoolSize = tuned.forwarders
	box := &outbox{
		writers: connect(j, j.writers, "on"),
		schema: sql.DefaultPostgreSQLSchema{
			SubscribeBatchSize:  tuned.batch,
			GeneratePayloadType: func(string) string { return "BYTEA" },
		},
		broker: must(amqp.NewPublisher(config, logger)),
	}

	// An offset that a crash forgets only repeats messages.
	readers := sql.BeginnerFromPgx(connect(j, tuned.forwarders, "off"))
	for index := range tuned.forwarders {
		subscriber := must(sql.NewSubscriber(readers, sql.SubscriberConfig{
			SchemaAdapter:  box.schema,
			OffsetsAdapter: sql.DefaultPostgreSQLOffsetsAdapter{},
			PollInterval:   tuned.poll,
			AckDeadline:    new(time.Duration),
		}, logger))
		check(subscriber.SubscribeInitialize(topic(index)))
		from := forwarder.Config{ForwarderTopic: topic(index)}
		box.forwarders = append(box.forwarders, must(forwarder.NewForwarder(subscriber, box.broker, logger, from)))
	}
	return box
}

func topic(index int) string {
	return fmt.Sprint("outbox_", index)
}

// connect opens all connections at once, and so before the clocks start.
func connect(j job, size int, synchronousCommit string) *pgxpool.Pool {
	config := must(pgxpool.ParseConfig(j.storeURL))
	config.MaxConns = int32(size)
	config.ConnConfig.RuntimeParams["synchronous_commit"] = synchronousCommit
	pool := must(pgxpool.NewWithConfig(context.Background(), config))
	for range size {
		defer must(pool.Acquire(context.Background())).Release()
	}
	return pool
}

func (o *outbox) relay() {
	for _, one := range o.forwarders {
		go func() { check(one.Run(context.Background())) }()
	}
	for _, one := range o.forwarders {
		<-one.Running()
	}
}

func (o *outbox) close() {
	for _, one := range o.forwarders {
		check(one.Close())
	}
	check(o.broker.Close())
}
