# Servers for the examples and tests, on loopback only. `scripts/servers` starts them on free
# ports and removes them afterwards; `docker compose up --wait rabbitmq` uses the usual ports.
services:
  rabbitmq:
    image: rabbitmq:${RABBITMQ_VERSION:-4.2.5}-management
    hostname: rabbit
    environment:
      # Check consumer timeouts twice a second instead of once a minute.
      RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: -rabbit channel_tick_interval 500
    ports:
      - 127.0.0.1:${AMQP_PORT:-5672}:5672
      - 127.0.0.1:${MANAGEMENT_PORT:-15672}:15672
    configs:
      - source: rabbitmq
        target: /etc/rabbitmq/conf.d/20-rabbit-listener.conf
    healthcheck:
      # The CLI tools would create the Erlang cookie as root, where the server cannot read it.
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/5672 && </dev/tcp/127.0.0.1/15672"]
      interval: 1s
      retries: 120

  redis:
    image: redis:${REDIS_VERSION:-8}
    command: [redis-server, --appendonly, "yes", --databases, "1024"]
    ports:
      - 127.0.0.1:${REDIS_PORT:-6379}:6379
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 1s
      retries: 60

  postgres:
    image: postgres:${POSTGRES_VERSION:-18}
    command: [postgres, -c, "fsync=${POSTGRES_FSYNC:-off}", -c, max_connections=300]
    environment:
      POSTGRES_PASSWORD: postgres
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    healthcheck:
      # Over TCP, because the server that sets up the database answers on the socket file.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 1s
      retries: 60

configs:
  rabbitmq:
    content: |
      # Refuse queues that are neither durable nor exclusive, as RabbitMQ 4.3 does.
      deprecated_features.permit.transient_nonexcl_queues = false
