//! A body whose frames are still arriving, and whether it goes to memory or to a file.

use super::{
    budget::{Budget, Charge},
    guard::Inbound,
    spill::{SpillFiles, Spilled, unreadable},
};
use crate::Error;

/// A smaller message is not counted, and a smaller body is not worth a file.
pub(super) const SMALL: usize = 1 << 10;
/// The most that is allocated on the word of a header alone.
const MAX_RESERVED: usize = 16 << 20;

pub(super) struct Body {
    size: usize,
    place: Place,
    charge: Option<Charge>,
}

enum Place {
    Memory(Vec<u8>),
    /// With the budget that pays if the file fails, and the size of the properties.
    File(Spilled, Budget, usize),
}

impl Body {
    /// `budget` is not called for a small message.
    pub(super) fn new(
        properties: usize,
        size: usize,
        budget: impl FnOnce() -> Option<Budget>,
        files: &mut SpillFiles,
    ) -> Self {
        let whole = properties + size;
        let Some(budget) = (whole >= SMALL).then(budget).flatten() else {
            return Self::in_memory(size, None);
        };
        // The other half is left for reading bodies back.
        if size >= SMALL && budget.used() + whole > budget.limit() / 2 {
            match files.reserve(size) {
                Ok(spilled) => {
                    let charge = Some(budget.charge(properties));
                    return Self { size, place: Place::File(spilled, budget, properties), charge };
                }
                Err(error) => files.report(&error),
            }
        }
        Self::in_memory(size, Some(budget.charge(whole)))
    }

    fn in_memory(size: usize, charge: Option<Charge>) -> Self {
        Self { size, place: Place::Memory(Vec::with_capacity(size.min(MAX_RESERVED))), charge }
    }

    /// How many bytes are still to come.
    pub(super) fn missing(&self) -> usize {
        match &self.place {
            Place::Memory(bytes) => self.size - bytes.len(),
            Place::File(spilled, ..) => self.size - spilled.len(),
        }
    }

    /// Fails only if a file can be neither written nor read.
    pub(super) fn append(&mut self, part: &[u8], files: &mut SpillFiles) -> Result<(), Error> {
        match &mut self.place {
            Place::Memory(bytes) => bytes.extend_from_slice(part),
            Place::File(spilled, budget, properties) => {
                let Err(error) = spilled.append(part) else { return Ok(()) };
                files.report(&error);
                let mut bytes = Vec::with_capacity(self.size);
                bytes.resize(spilled.len(), 0);
                spilled.read_into(&mut bytes).map_err(unreadable)?;
                bytes.extend_from_slice(part);
                self.charge = Some(budget.charge(*properties + self.size));
                self.place = Place::Memory(bytes);
            }
        }
        Ok(())
    }

    pub(super) fn complete(self, inbound: &mut Inbound) {
        inbound.charge = self.charge;
        match self.place {
            Place::Memory(bytes) => inbound.message.body = bytes.into(),
            Place::File(spilled, ..) => inbound.spilled = Some(spilled),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::{Destination, Message, amqp::Envelope};

    fn complete(body: Body) -> Inbound {
        assert_eq!(body.missing(), 0);
        let destination = Destination::queue("q");
        let envelope = Envelope { tag: 1, consumer: 1, redelivered: false, destination };
        let mut inbound = Inbound::new(envelope, Message::default());
        body.complete(&mut inbound);
        inbound
    }

    fn receive(properties: usize, size: usize, budget: &Budget, files: &mut SpillFiles) -> Inbound {
        let mut body = Body::new(properties, size, || Some(budget.clone()), files);
        body.append(&vec![1; size], files).unwrap();
        complete(body)
    }

    /// The warnings that `act` logs.
    fn warnings(act: impl FnOnce()) -> String {
        let log = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
        tracing::subscriber::with_default(subscriber, act);
        std::fs::read_to_string(log).unwrap()
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn what_is_in_memory_is_charged_and_no_large_body_passes_half_the_budget(
            limit in 0_usize..30_000,
            messages in vec((2_usize..1500, 0_usize..4000, any::<bool>()), 1..20),
        ) {
            let (budget, mut files) = (Budget::new(limit), SpillFiles::default());
            let mut held = Vec::new();
            for (properties, size, keep) in messages {
                let before = budget.used();
                let inbound = receive(properties, size, &budget, &mut files);
                let spilled = inbound.spilled.as_ref().map_or(0, Spilled::len);
                let in_memory = properties + inbound.message.body.len();
                prop_assert_eq!(in_memory + spilled, properties + size);
                let counted = if properties + size < SMALL { 0 } else { in_memory };
                prop_assert_eq!(budget.used() - before, counted);
                let fits = before + properties + size <= limit / 2;
                prop_assert_eq!(spilled > 0, size >= SMALL && !fits);
                held.extend(keep.then_some(inbound));
            }
            drop(held);
            prop_assert_eq!(budget.used(), 0);
        }
    }

    #[test]
    fn without_a_temporary_folder_bodies_stay_in_memory_with_one_warning() {
        let parent = tempfile::tempdir().unwrap();
        let (budget, mut files) = (Budget::new(0), SpillFiles::new(parent.path().join("no"), 1));
        let log = warnings(|| {
            let held = [(); 3].map(|()| receive(10, 2000, &budget, &mut files));
            assert!(held.iter().all(|inbound| inbound.message.body == vec![1; 2000]));
            assert_eq!(budget.used(), 3 * 2010);
        });
        assert_eq!(log.matches("TMPDIR").count(), 1, "{log}");
    }

    #[test]
    fn a_body_moves_to_memory_when_the_disk_fills_half_way() {
        let (budget, mut files) = (Budget::new(0), SpillFiles::default());
        let mut body = Body::new(10, 3000, || Some(budget.clone()), &mut files);
        body.append(&[1; 1000], &mut files).unwrap();
        let Place::File(spilled, ..) = &body.place else { panic!("it is in memory") };
        spilled.fill_disk();
        let log = warnings(|| body.append(&[2; 1000], &mut files).unwrap());
        body.append(&[3; 1000], &mut files).unwrap();
        let inbound = complete(body);
        assert_eq!(inbound.message.body, [[1; 1000], [2; 1000], [3; 1000]].concat());
        assert_eq!((budget.used(), inbound.spilled.is_none()), (3010, true));
        assert!(log.contains("TMPDIR"), "{log}");
    }
}
