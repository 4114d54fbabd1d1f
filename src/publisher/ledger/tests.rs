use proptest::{collection::vec, prelude::*};
use tokio::sync::oneshot::Receiver;

use super::*;
use crate::{amqp::Envelope, message::Destination, publisher::outgoing::Answer};

const FRAME_MAX: usize = 4096;

/// What the model broker does with a message. It reads this from the body.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Accept,
    Return,
    Nack,
    CloseChannel,
}

fn submit(ledger: &mut Ledger, message: Message, limit: Duration) -> Receiver<Answer> {
    let (outgoing, answer) =
        Outgoing::new(Destination::queue("q"), message, Instant::now() + limit);
    ledger.push(outgoing);
    answer
}

fn failure(answer: &mut Receiver<Answer>) -> Option<ErrorKind> {
    answer.try_recv().expect("an answer").err().map(|error| error.kind())
}

proptest! {
    #![proptest_config(crate::util::seeded())]

    #[test]
    fn each_send_gets_its_own_outcome_even_when_all_share_an_id(
        fates in vec(prop::sample::select(&[Fate::Accept, Fate::Return, Fate::Nack, Fate::CloseChannel][..]), 1..40),
        seed in any::<u64>(),
    ) {
        let (mut ledger, mut random) = (Ledger::new(false), fastrand::Rng::with_seed(seed));
        let message = |index| Message::bytes(vec![index as u8]).with_id("same");
        let mut answers: Vec<_> =
            (0..fates.len()).map(|i| submit(&mut ledger, message(i), STUCK)).collect();

        let mut ever_cut = false;
        while !ledger.is_empty() {
            let mut written = Vec::new();
            while let Some(sent) = ledger.next_to_write(FRAME_MAX, Instant::now()) {
                let message = sent.message.clone();
                written.push((ledger.last_tag, fates[usize::from(message.body[0])], message));
            }
            let closes_at = written.iter().position(|(_, fate, _)| *fate == Fate::CloseChannel);
            written.truncate(closes_at.unwrap_or(usize::MAX));
            for (_, _, message) in written.iter().filter(|(_, fate, _)| *fate == Fate::Return) {
                let envelope = Envelope {
                    tag: 0,
                    consumer: 0,
                    redelivered: false,
                    destination: Destination::queue("q"),
                };
                ledger.returned(&Inbound::new(envelope, message.clone()));
            }
            // Confirms come in any order, and an ending channel loses some of them.
            random.shuffle(&mut written);
            let cut = random.u8(..8) == 0;
            ever_cut |= cut;
            if closes_at.is_none() && random.bool() {
                ledger.clear();
            }
            let confirms = if cut || closes_at.is_some() {
                random.usize(..=written.len())
            } else {
                written.len()
            };
            for (tag, fate, _) in &written[..confirms] {
                ledger.confirmed(*tag, false, *fate != Fate::Nack);
            }
            if cut || closes_at.is_some() {
                ledger.channel_lost(&Error::new(
                    if cut { ErrorKind::Connection } else { ErrorKind::NotFound },
                    "gone",
                ));
            }
        }

        for (fate, answer) in fates.iter().zip(&mut answers) {
            let expected = match fate {
                Fate::Accept => None,
                Fate::Return => Some(ErrorKind::Unroutable),
                Fate::Nack | Fate::CloseChannel => Some(ErrorKind::Refused),
            };
            let failure = failure(answer);
            // The first attempt may have been stored.
            let unknown = ever_cut && *fate == Fate::Nack && failure == Some(ErrorKind::Unknown);
            prop_assert!(failure == expected || unknown, "{:?} ended as {:?}", fate, failure);
        }
    }
}

#[test]
fn a_message_that_is_never_confirmed_holds_up_the_others_only_briefly() {
    let (mut ledger, now) = (Ledger::new(false), Instant::now());
    let _answers = [(); 2].map(|()| submit(&mut ledger, Message::default(), STUCK));
    assert!(ledger.next_to_write(FRAME_MAX, now).is_some());
    assert!(ledger.next_to_write(FRAME_MAX, now).is_none());
    assert!(!ledger.is_held_up(now) && ledger.is_held_up(now + HELD_UP));
    ledger.clear();
    assert!(ledger.next_to_write(FRAME_MAX, now).is_some());
}

#[test]
fn a_timeout_tells_unknown_from_not_sent() {
    let mut ledger = Ledger::new(false);
    let mut written = submit(&mut ledger, Message::default(), Duration::ZERO);
    let mut waiting = submit(&mut ledger, Message::default(), Duration::ZERO);
    assert!(ledger.next_to_write(FRAME_MAX, Instant::now()).is_some());
    ledger.expire(Instant::now(), || Error::new(ErrorKind::Timeout, "late"));
    assert_eq!(failure(&mut written), Some(ErrorKind::Unknown));
    assert_eq!(failure(&mut waiting), Some(ErrorKind::NotSent));
}

#[test]
fn a_request_whose_caller_gave_up_leaves_nothing_behind() {
    let mut ledger = Ledger::new(true);
    let answer = submit(&mut ledger, Message::default().with_correlation_id("1"), STUCK);
    assert!(ledger.next_to_write(FRAME_MAX, Instant::now()).is_some());
    ledger.confirmed(1, true, true);
    assert!(!ledger.is_empty());
    drop(answer);
    ledger.expire(Instant::now(), || unreachable!());
    assert!(ledger.is_empty() && ledger.request_tags.is_empty());
}

#[test]
fn a_reply_can_overtake_the_confirm() {
    let mut ledger = Ledger::new(true);
    let mut answer = submit(&mut ledger, Message::default().with_correlation_id("1"), STUCK);
    assert!(ledger.next_to_write(FRAME_MAX, Instant::now()).is_some());
    ledger.replied(Message::text("pong").with_correlation_id("1"));
    assert_eq!(answer.try_recv().unwrap().unwrap().unwrap().body(), b"pong");
    ledger.confirmed(1, false, true);
    assert!(ledger.is_empty());
}
