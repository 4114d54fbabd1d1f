//! Declaring, inspecting and deleting topology. A call that the broker refuses ends its channel.

use futures::FutureExt;
use lapin::{
    ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    types::{FieldTable, ShortString, parsing::parse_field_table},
};

use super::channel::{Channel, short};
use crate::{
    Error, ErrorKind,
    amqp::check_header_size,
    message::{Headers, MAX_NAME},
    topology::{Binding, Exchange, Properties, STREAM_OFFSET, Target, check_name},
};

impl Channel {
    pub(crate) async fn declare_queue(
        &self,
        name: &str,
        properties: &Properties,
    ) -> Result<(), Error> {
        let &Properties { durable, exclusive, auto_delete, ref arguments } = properties;
        let options = QueueDeclareOptions { durable, exclusive, auto_delete, ..Default::default() };
        self.call(self.lapin.queue_declare(queue_name(name)?, options, self.table(arguments)?))
            .await
            .map(drop)
    }

    /// Asks to consume in a way that every type of queue refuses, and so receives nothing. The
    /// refusal names the type.
    pub(crate) async fn ask_queue_type(&self, name: &str) -> Result<(), Error> {
        // Only a stream takes an offset, and it takes no priority.
        let mut arguments = Headers::from_iter([("x-priority", 0)]);
        arguments.insert(STREAM_OFFSET, "next");
        let (name, arguments) = (queue_name(name)?, self.table(&arguments)?);
        self.call(self.lapin.basic_consume(name, "type".into(), Default::default(), arguments))
            .await
            .map(drop)
    }

    pub(crate) async fn declare_exchange(&self, exchange: &Exchange) -> Result<(), Error> {
        let Exchange { name, kind, auto_delete, internal, arguments } = exchange;
        let options = ExchangeDeclareOptions {
            durable: true,
            auto_delete: *auto_delete,
            internal: *internal,
            ..Default::default()
        };
        let declare = async {
            let kind = ExchangeKind::Custom(short("exchange type", kind)?.to_string());
            self.call(self.lapin.exchange_declare(
                exchange_name(name)?,
                kind,
                options,
                self.table(arguments)?,
            ))
            .await
        };
        declare
            .await
            .map_err(|error| error.context(format_args!("cannot declare exchange {name:?}")))
    }

    /// Adds the binding, or removes it if it is not `wanted`.
    pub(crate) async fn bind(&self, binding: &Binding, wanted: bool) -> Result<(), Error> {
        let change = async {
            let (from, key) =
                (exchange_name(&binding.source)?, short("binding key", &binding.key)?);
            let (lapin, arguments) = (&self.lapin, self.table(&binding.arguments)?);
            let change = match &binding.target {
                Target::Queue(to) if wanted => {
                    lapin.queue_bind(queue_name(to)?, from, key, <_>::default(), arguments).boxed()
                }
                Target::Queue(to) => {
                    lapin.queue_unbind(queue_name(to)?, from, key, arguments).boxed()
                }
                Target::Exchange(to) => {
                    let to = exchange_name(to)?;
                    if wanted {
                        lapin.exchange_bind(to, from, key, <_>::default(), arguments).boxed()
                    } else {
                        lapin.exchange_unbind(to, from, key, <_>::default(), arguments).boxed()
                    }
                }
            };
            self.call(change).await
        };
        let (Target::Queue(target) | Target::Exchange(target)) = &binding.target;
        let verb = if wanted { "bind" } else { "unbind" };
        change.await.map_err(|error| {
            error.context(format_args!("cannot {verb} {target:?} and {:?}", binding.source))
        })
    }

    /// The numbers of waiting messages and of consumers.
    pub(crate) async fn inspect_queue(&self, name: &str) -> Result<(u32, u32), Error> {
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        let queue = self
            .call(self.lapin.queue_declare(queue_name(name)?, options, FieldTable::default()))
            .await?;
        Ok((queue.message_count(), queue.consumer_count()))
    }

    pub(crate) async fn purge_queue(&self, name: &str) -> Result<u32, Error> {
        self.call(self.lapin.queue_purge(queue_name(name)?, Default::default())).await
    }

    pub(crate) async fn delete_queue(&self, name: &str) -> Result<u32, Error> {
        self.call(self.lapin.queue_delete(queue_name(name)?, Default::default())).await
    }

    pub(crate) async fn delete_exchange(&self, name: &str) -> Result<(), Error> {
        self.call(self.lapin.exchange_delete(exchange_name(name)?, Default::default())).await
    }

    /// Goes by way of the wire format, which both sides already speak.
    fn table(&self, arguments: &Headers) -> Result<FieldTable, Error> {
        let mut bytes = Vec::new();
        arguments.encode(&mut bytes)?;
        // The table shares its frame with up to three names.
        check_header_size(bytes.len() + 3 * (MAX_NAME + 1), self.frame_max)?;
        let parsed = parse_field_table(bytes.as_slice()).map(|(_, table)| table);
        parsed.map_err(|_| {
            Error::new(
                ErrorKind::InvalidInput,
                "an argument's name is not UTF-8, or it nests too deep",
            )
        })
    }
}

fn queue_name(name: &str) -> Result<ShortString, Error> {
    check_name("queue name", name).map(|()| name.into())
}

fn exchange_name(name: &str) -> Result<ShortString, Error> {
    check_name("exchange name", name).map(|()| name.into())
}
