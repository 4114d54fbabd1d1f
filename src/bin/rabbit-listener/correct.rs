//! `rabbit-listener parked replay --body`, which gives one parked message a new body.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use futures::{StreamExt, TryStreamExt};
use rabbit_listener::{
    Bytes, Destination, Message,
    parked::{Corrected, Parked, ParkedMessage},
};
use serde::de::IgnoredAny;

use crate::{Stop, output};

/// Reads a file, or stdin for `-`.
pub(crate) fn read_body(path: &Path) -> Result<Bytes, Stop> {
    let mut body = Vec::new();
    let (origin, read) = if path == Path::new("-") {
        ("stdin".into(), io::stdin().read_to_end(&mut body))
    } else {
        (format!("{path:?}"), fs::File::open(path).and_then(|mut file| file.read_to_end(&mut body)))
    };
    match read {
        Err(error) => Err(Stop::Usage(format!("cannot read the body from {origin}: {error}"))),
        // That is what a failed command leaves in a pipe, and the old body would be gone.
        Ok(0) => Err(Stop::Usage(format!("the body from {origin} is empty"))),
        Ok(_) => Ok(body.into()),
    }
}

/// The selected message. It fails unless there is just one.
pub(crate) async fn sole(parked: &Parked) -> Result<Message, Stop> {
    // A listing keeps the order of the parked messages only if it runs to its end.
    let mut listing = parked.list();
    let first = listing.try_next().await?;
    let others = listing.try_fold(0, async |count, _| Ok(count + 1)).await?;
    let Some(first) = first else {
        return Err(Stop::Failed("no parked message matches, so none was corrected".into()));
    };
    if others > 0 {
        return Err(Stop::Failed(format!(
            "--body is for one message, but {} match, so none was corrected; choose one with --id \
             or --error, or take the first with --limit 1",
            others + 1
        )));
    }
    Ok(readable(first.into_message()))
}

/// The correction that gives `body` to the message that was `seen`, and to no other.
pub(crate) fn replacing(parked: Parked, seen: Message, body: Bytes) -> Corrected {
    parked.at_most(1).corrected(move |message| {
        if (message.id(), message.body()) != (seen.id(), seen.body()) {
            return Err("it is not the message that matched a moment ago; try again".into());
        }
        let message = message.with_body(body.clone());
        if message.content_type().is_some_and(is_json) {
            message.to_json::<IgnoredAny>()?;
        }
        Ok(message)
    })
}

/// Prints what a replay would send, with its whole body as the listener would get it.
pub(crate) async fn preview(
    corrected: &Corrected,
    json: bool,
    print: impl Fn(&str) -> io::Result<()>,
) -> Result<(), Stop> {
    let messages: Vec<_> = corrected.preview().try_collect().await?;
    for parked in messages {
        let shown = Shown { message: readable(parked.message().clone()), parked };
        let body = str::from_utf8(shown.message.body()).ok().filter(|_| !json).map(str::to_owned);
        output::list(futures::stream::iter([shown]).map(Ok), json, &print).await?;
        for line in body.iter().flat_map(|body| [""].into_iter().chain(body.lines())) {
            print(&output::inert(line))?;
        }
    }
    Ok(())
}

/// A corrected message, decompressed.
struct Shown {
    parked: ParkedMessage,
    message: Message,
}

impl output::Listed for Shown {
    const HEADINGS: &[&str] = &["TO QUEUE", "CONTENT TYPE"];

    fn cells(&self) -> Vec<Option<String>> {
        vec![Some(self.parked.queue().to_owned()), self.message.content_type().map(str::to_owned)]
    }

    fn fields(&self) -> serde_json::Value {
        serde_json::json!({ "queue": self.parked.queue() })
    }

    fn message(&self) -> &Message {
        &self.message
    }

    fn destination(&self) -> Option<&Destination> {
        Some(self.parked.destination())
    }

    fn error(&self) -> Option<&str> {
        self.parked.error()
    }
}

fn readable(message: Message) -> Message {
    message.clone().decompressed().unwrap_or(message)
}

fn is_json(content_type: &str) -> bool {
    let is_json = |it: mime::Mime| it.subtype() == mime::JSON || it.suffix() == Some(mime::JSON);
    content_type.parse().is_ok_and(is_json)
}
