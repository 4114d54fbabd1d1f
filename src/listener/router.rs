//! One queue, several handlers.

use std::{collections::HashMap, fmt, marker::PhantomData};

use futures::future::BoxFuture;

use super::{Delivery, Failure, Handler, Json};
use crate::message::TypedMessage;

/// A [`Handler`] that picks another one for each message. A message that matches no route, and
/// finds no fallback, is parked.
///
/// ```
/// # use rabbit_listener::*;
/// # async fn created() {} async fn cancelled() {} async fn other() {}
/// # fn example(builder: ContainerBuilder) {
/// let router = Router::by_type()
///     .route("order.created", created)
///     .route("order.cancelled", cancelled)
///     .fallback(other);
/// builder.handler(router);
/// # }
/// ```
#[must_use]
pub struct Router<S = ()> {
    by: By,
    exact: HashMap<String, Route<S>>,
    patterns: Vec<(Vec<String>, Route<S>)>,
    fallback: Option<Route<S>>,
}

enum By {
    Type,
    Header(String),
    RoutingKey,
    Function(Box<Names>),
}

type Names = dyn Fn(&Delivery) -> Result<Vec<String>, Failure> + Send + Sync;

impl fmt::Display for By {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Type => f.write_str("type"),
            Self::Header(header) => write!(f, "{header:?} header"),
            Self::RoutingKey => f.write_str("routing key"),
            Self::Function(_) => f.write_str("name"),
        }
    }
}

/// The arguments of a handler whose last one is a [`TypedMessage`], by which [`Router::on`] routes.
#[diagnostic::on_unimplemented(
    message = "`on` cannot tell which messages this handler takes",
    note = "its last argument must be a `TypedMessage`; for any other handler, name the route with `.route(name, handler)`"
)]
pub trait TypedArguments {
    /// The type's [name](TypedMessage::TYPE).
    const TYPE: &'static str;
}

#[diagnostic::do_not_recommend]
impl<T: TypedMessage> TypedArguments for T {
    const TYPE: &'static str = T::TYPE;
}

macro_rules! ending_in_typed {
    ($($arguments:ty: $($T:ident)*;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($T,)* Last: TypedArguments> TypedArguments for $arguments {
            const TYPE: &'static str = Last::TYPE;
        }
    )*};
}
ending_in_typed! {
    Json<Last>:;
    Result<Last, Failure>:;
    (Last,):;
    (A, Last): A;
    (A, B, Last): A B;
    (A, B, C, Last): A B C;
    (A, B, C, D, Last): A B C D;
    (A, B, C, D, E, Last): A B C D E;
    (A, B, C, D, E, G, Last): A B C D E G;
    (A, B, C, D, E, G, H, Last): A B C D E G H;
}

type Route<S> = Box<dyn ErasedHandler<S>>;

trait ErasedHandler<S>: Send + Sync {
    fn call<'a>(
        &'a self,
        delivery: &'a Delivery,
        state: &'a S,
    ) -> BoxFuture<'a, Result<(), Failure>>;

    fn ready(&self) -> BoxFuture<'_, Result<(), Failure>>;
}

impl<H: Handler<Args, S>, Args: 'static, S: 'static> ErasedHandler<S>
    for (H, PhantomData<fn(Args)>)
{
    fn call<'a>(
        &'a self,
        delivery: &'a Delivery,
        state: &'a S,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(self.0.call(delivery, state))
    }

    fn ready(&self) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(self.0.ready())
    }
}

impl<S: 'static> Router<S> {
    /// Routes on the `type` property, or failing that on Spring's `__TypeId__` header.
    pub fn by_type() -> Self {
        Self::new(By::Type)
    }

    /// Routes on the text of a header.
    pub fn by_header(name: impl Into<String>) -> Self {
        Self::new(By::Header(name.into()))
    }

    /// Routes on the routing key. A route can be a topic pattern with `*` and `#`. An exact route
    /// wins, and then the first pattern that matches.
    pub fn by_routing_key() -> Self {
        Self::new(By::RoutingKey)
    }

    /// Routes on the names that `names` finds in a delivery. The first that has a route wins. If it
    /// fails, so does the call.
    ///
    /// ```
    /// use rabbit_listener::{Json, Router};
    ///
    /// // MassTransit's, whose `messageType` is a list.
    /// #[derive(serde::Deserialize)]
    /// #[serde(rename_all = "camelCase")]
    /// struct Envelope<T> {
    ///     message_type: Vec<String>,
    ///     message: T,
    /// }
    ///
    /// async fn placed(Json(envelope): Json<Envelope<u64>>) {}
    ///
    /// let router: Router = Router::by(|delivery| {
    ///     Ok(delivery.to_json::<Envelope<serde::de::IgnoredAny>>()?.message_type)
    /// })
    /// .route("urn:message:Shop:OrderPlaced", placed);
    /// ```
    pub fn by<I: IntoIterator<Item: Into<String>>>(
        names: impl Fn(&Delivery) -> Result<I, Failure> + Send + Sync + 'static,
    ) -> Self {
        let names =
            move |delivery: &Delivery| Ok(names(delivery)?.into_iter().map(Into::into).collect());
        Self::new(By::Function(Box::new(names)))
    }

    fn new(by: By) -> Self {
        Self { by, exact: HashMap::new(), patterns: Vec::new(), fallback: None }
    }

    /// Sends the messages that match `name` to `handler`.
    ///
    /// # Panics
    /// If `name` already has a route, since one of the two could never run.
    #[track_caller]
    pub fn route<Args: 'static>(
        mut self,
        name: impl Into<String>,
        handler: impl Handler<Args, S>,
    ) -> Self {
        let (name, route): (String, Route<S>) = (name.into(), Box::new((handler, PhantomData)));
        let words: Vec<_> = name.split('.').map(str::to_owned).collect();
        let taken = self.exact.contains_key(&name)
            || self.patterns.iter().any(|(known, _)| *known == words);
        assert!(!taken, "the router has two routes for {name:?}");
        if matches!(self.by, By::RoutingKey) && words.iter().any(|word| word == "*" || word == "#")
        {
            self.patterns.push((words, route));
        } else {
            self.exact.insert(name, route);
        }
        self
    }

    /// Sends `handler` the [typed messages](TypedMessage) that it takes as its last argument.
    ///
    /// # Panics
    /// If that type already has a route.
    #[track_caller]
    pub fn on<Args: TypedArguments + 'static>(self, handler: impl Handler<Args, S>) -> Self {
        self.route(Args::TYPE, handler)
    }

    /// Sends the messages that match no route to `handler`.
    pub fn fallback<Args: 'static>(self, handler: impl Handler<Args, S>) -> Self {
        Self { fallback: Some(Box::new((handler, PhantomData))), ..self }
    }

    fn pick(&self, delivery: &Delivery) -> Result<&Route<S>, Failure> {
        match &self.by {
            By::Type => self.find(delivery.type_names()),
            By::Header(header) => self.find(delivery.headers().get_str(header).into_iter()),
            By::RoutingKey => self.find(std::iter::once(delivery.routing_key())),
            By::Function(names) => self.find(names(delivery)?.iter().map(String::as_str)),
        }
    }

    fn find<'a>(
        &self,
        mut names: impl Iterator<Item = &'a str> + Clone,
    ) -> Result<&Route<S>, Failure> {
        let by_name = |name: &str| {
            let by_pattern = || {
                self.patterns
                    .iter()
                    .find(|(pattern, _)| matches(pattern, name))
                    .map(|(_, route)| route)
            };
            self.exact.get(name).or_else(by_pattern)
        };
        names.clone().find_map(by_name).or(self.fallback.as_ref()).ok_or_else(|| {
            let what = &self.by;
            Failure::permanent(match names.next() {
                Some(name) => format!("no route matches the {what} {name:?}"),
                None => format!("no route matches a message without a {what}"),
            })
        })
    }
}

#[diagnostic::do_not_recommend]
impl<S: Sync + 'static> Handler<Router<S>, S> for Router<S> {
    async fn call(&self, delivery: &Delivery, state: &S) -> Result<(), Failure> {
        let route = self.pick(delivery)?;
        route.as_ref().call(delivery, state).await
    }

    async fn ready(&self) -> Result<(), Failure> {
        let patterns = self.patterns.iter().map(|(_, route)| route);
        let routes: Vec<_> = self.exact.values().chain(patterns).chain(&self.fallback).collect();
        for route in routes {
            route.as_ref().ready().await?;
        }
        Ok(())
    }
}

impl<S> fmt::Debug for Router<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Router")
            .field("by", &format_args!("{}", self.by))
            .field("routes", &self.exact.keys())
            .finish_non_exhaustive()
    }
}

/// Matches as a topic exchange does. Going back only to the latest `#` keeps it from blowing up.
fn matches(pattern: &[String], key: &str) -> bool {
    let mut words = key.split('.');
    if key.is_empty() {
        words.next();
    }
    let (mut pattern, mut retry) = (pattern, None);
    loop {
        if let [first, rest @ ..] = pattern
            && first == "#"
        {
            (pattern, retry) = (rest, Some((rest, words.clone())));
            continue;
        }
        match (pattern, words.next(), &mut retry) {
            (_, None, _) => return pattern.is_empty(),
            ([first, rest @ ..], Some(word), _) if first == "*" || first == word => pattern = rest,
            (_, _, Some((after_hash, skipped))) => {
                skipped.next();
                (pattern, words) = (after_hash, skipped.clone());
            }
            (_, _, None) => return false,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    fn by_definition(pattern: &[String], words: &[String]) -> bool {
        match (pattern, words) {
            ([], _) => words.is_empty(),
            ([first, rest @ ..], _) if first == "#" => {
                (0..=words.len()).any(|n| by_definition(rest, &words[n..]))
            }
            ([first, rest @ ..], [word, others @ ..]) => {
                (first == "*" || first == word) && by_definition(rest, others)
            }
            (_, []) => false,
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn patterns_match_as_topics_do(pattern in vec("[ab*#]", 1..6), words in vec("[ab]", 0..6)) {
            prop_assert_eq!(
                super::matches(&pattern, &words.join(".")),
                by_definition(&pattern, &words)
            );
        }
    }
}
