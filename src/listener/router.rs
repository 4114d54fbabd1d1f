//! One queue, several handlers.

use std::{collections::HashMap, fmt, marker::PhantomData};

use futures::future::BoxFuture;

use super::{Delivery, Failure, Handler};

/// Where Spring AMQP's JSON converter puts the type.
const SPRING_TYPE_ID: &str = "__TypeId__";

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

#[derive(Debug, PartialEq)]
enum By {
    Type,
    Header(String),
    RoutingKey,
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
        if self.by == By::RoutingKey && words.iter().any(|word| word == "*" || word == "#") {
            self.patterns.push((words, route));
        } else {
            self.exact.insert(name, route);
        }
        self
    }

    /// Sends the messages that match no route to `handler`.
    pub fn fallback<Args: 'static>(self, handler: impl Handler<Args, S>) -> Self {
        Self { fallback: Some(Box::new((handler, PhantomData))), ..self }
    }

    fn pick(&self, delivery: &Delivery) -> Result<&Route<S>, Failure> {
        let names = match &self.by {
            By::Type => [delivery.message_type(), delivery.headers().get_str(SPRING_TYPE_ID)],
            By::Header(header) => [delivery.headers().get_str(header), None],
            By::RoutingKey => [Some(delivery.routing_key()), None],
        };
        let by_name = |name: &str| {
            let by_pattern = || {
                self.patterns
                    .iter()
                    .find(|(pattern, _)| matches(pattern, name))
                    .map(|(_, route)| route)
            };
            self.exact.get(name).or_else(by_pattern)
        };
        names.into_iter().flatten().find_map(by_name).or(self.fallback.as_ref()).ok_or_else(|| {
            let what = match &self.by {
                By::Type => "type".to_owned(),
                By::Header(header) => format!("{header:?} header"),
                By::RoutingKey => "routing key".to_owned(),
            };
            Failure::permanent(match names.into_iter().flatten().next() {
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
            .field("by", &self.by)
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
