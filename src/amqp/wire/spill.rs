//! Temporary files for the bodies that do not fit in a byte budget.
//!
//! Bodies share segments. A segment is a file with no name, so it vanishes with its last body, or
//! with the process.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
};

use bytes::Bytes;
use memmap2::MmapMut;

use crate::{Error, ErrorKind, util::lock};

const SEGMENT_SIZE: u64 = 32 << 20;
/// New segments double in size each time this many more are open, so a terabyte takes about a
/// hundred descriptors.
const SEGMENTS_PER_DOUBLING: usize = 8;
/// glibc keeps freed buffers in an arena for each thread, so a body of this size is read into pages
/// of its own, which go back to the system with it.
const MAPPED_FROM: usize = 128 << 10;
/// The most that a reader takes while the socket's task may be waiting to write.
const READ_STEP: usize = 256 << 10;

/// Hands out room in temporary files.
#[derive(Debug)]
pub(super) struct SpillFiles {
    folder: PathBuf,
    segment_size: u64,
    /// Oldest first. Only bodies keep a segment open.
    segments: Vec<Weak<Segment>>,
    /// How much of the newest segment has been handed out.
    end: u64,
    warned: bool,
}

type Segment = Mutex<File>;

/// A body that waits in a temporary file. Dropping it gives up its room.
#[derive(Debug)]
pub(crate) struct Spilled {
    /// `None` only in a simulation.
    segment: Option<Arc<Segment>>,
    start: u64,
    len: usize,
}

impl Default for SpillFiles {
    fn default() -> Self {
        Self::new(tempfile::env::temp_dir(), SEGMENT_SIZE)
    }
}

impl SpillFiles {
    pub(super) fn new(folder: PathBuf, segment_size: u64) -> Self {
        Self { folder, segment_size, segments: Vec::new(), end: 0, warned: false }
    }

    /// An empty body with room for `size` bytes.
    pub(super) fn reserve(&mut self, size: usize) -> io::Result<Spilled> {
        let open = self.segments.iter().filter(|segment| segment.strong_count() > 0).count();
        let has_room = self.end < self.segment_size << (open / SEGMENTS_PER_DOUBLING);
        let segment = match self.segments.last().and_then(Weak::upgrade) {
            Some(segment) if has_room => segment,
            _ => self.open_segment()?,
        };
        let start = self.end;
        self.end += size as u64;
        Ok(Spilled { segment: Some(segment), start, len: 0 })
    }

    /// Logs the first failure only, because it tends to repeat for every message.
    pub(super) fn report(&mut self, error: &io::Error) {
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!(
                error = error.to_string(),
                folder = self.folder.display().to_string(),
                "cannot write a temporary file, so messages over the byte limit stay in memory; \
                 set TMPDIR to a writable folder with free space"
            );
        }
    }

    fn open_segment(&mut self) -> io::Result<Arc<Segment>> {
        let segment = Arc::new(Mutex::new(tempfile::tempfile_in(&self.folder)?));
        self.segments.retain(|segment| segment.strong_count() > 0);
        self.segments.push(Arc::downgrade(&segment));
        self.end = 0;
        Ok(segment)
    }
}

impl Spilled {
    /// A body of `len` zeros that needs no file.
    #[cfg(test)]
    pub(crate) fn pretend(len: usize) -> Self {
        Self { segment: None, start: 0, len }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Brings the body into memory. The caller charges it to the budget.
    pub(crate) async fn read(self) -> Result<Bytes, Error> {
        let read = match self.segment {
            Some(_) => tokio::task::spawn_blocking(move || self.load()).await,
            None => Ok(self.load()),
        };
        read.unwrap_or_else(|error| Err(error.into())).map_err(unreadable)
    }

    /// After a failure, what was appended before can still be read.
    pub(super) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.at(self.len, |file| file.write_all(bytes))?;
        self.len += bytes.len();
        Ok(())
    }

    /// Fills `out`, which is as long as the body. It blocks.
    pub(super) fn read_into(&self, out: &mut [u8]) -> io::Result<()> {
        let mut steps = (0..).step_by(READ_STEP).zip(out.chunks_mut(READ_STEP));
        steps.try_for_each(|(offset, step)| self.at(offset, |file| file.read_exact(step)))
    }

    fn load(&self) -> io::Result<Bytes> {
        if self.len < MAPPED_FROM {
            let mut body = vec![0; self.len];
            self.read_into(&mut body).map(|()| body.into())
        } else {
            let mut body = MmapMut::map_anon(self.len)?;
            self.read_into(&mut body).map(|()| Bytes::from_owner(body))
        }
    }

    fn at(&self, offset: usize, act: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let Some(segment) = &self.segment else { return Ok(()) };
        let mut file = lock(segment);
        file.seek(SeekFrom::Start(self.start + offset as u64))?;
        act(&mut file)
    }
}

/// The broker still has the message, so the remedy is that of a lost connection: receive it again.
pub(super) fn unreadable(error: io::Error) -> Error {
    let what = "cannot read a message back from its temporary file (see TMPDIR)";
    Error::caused(ErrorKind::Connection, what, error)
}

#[cfg(test)]
impl Spilled {
    /// Makes later writes fail, as on a full disk.
    pub(super) fn fill_disk(&self) {
        let mut copy = tempfile::NamedTempFile::new().unwrap();
        let mut file = lock(self.segment.as_ref().unwrap());
        file.rewind().unwrap();
        io::copy(&mut *file, &mut copy).unwrap();
        *file = File::open(copy.path()).unwrap();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::{collection::vec, prelude::*, sample::Index};

    use super::*;

    const SMALL_SEGMENT: u64 = 1000;

    fn files() -> SpillFiles {
        SpillFiles::new(tempfile::env::temp_dir(), SMALL_SEGMENT)
    }

    fn spill(files: &mut SpillFiles, body: &[u8]) -> Spilled {
        let mut spilled = files.reserve(body.len()).unwrap();
        spilled.append(body).unwrap();
        spilled
    }

    /// The open files, and the bytes in them.
    fn usage(files: &SpillFiles) -> (usize, u64) {
        let open: Vec<_> = files.segments.iter().filter_map(Weak::upgrade).collect();
        (open.len(), open.iter().map(|file| lock(file).metadata().unwrap().len()).sum())
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn bodies_come_back_whole_however_their_writes_and_reads_interleave(
            bodies in vec(vec(any::<u8>(), 1..700), 1..12),
            turns in vec((any::<Index>(), 1_usize..400), 1..20),
        ) {
            let mut files = files();
            let mut open: Vec<_> =
                bodies.iter().map(|body| (body, files.reserve(body.len()).unwrap())).collect();
            for (which, step) in turns.iter().cycle() {
                if open.is_empty() {
                    break;
                }
                let which = which.index(open.len());
                let (body, spilled) = &mut open[which];
                match body[spilled.len()..].chunks(*step).next() {
                    Some(part) => spilled.append(part).unwrap(),
                    None => {
                        let (body, spilled) = open.swap_remove(which);
                        prop_assert_eq!(&spilled.load().unwrap(), body);
                    }
                }
            }
            prop_assert_eq!(usage(&files), (0, 0));
        }

        #[test]
        fn a_flow_that_never_empties_holds_little_more_disk_than_its_bodies(
            sizes in vec(1_usize..500, 200),
            window in 1_usize..12,
        ) {
            let (mut files, mut held) = (files(), VecDeque::new());
            for size in sizes {
                held.push_back(spill(&mut files, &vec![7; size]));
                if held.len() > window {
                    held.pop_front();
                }
                let live = held.iter().map(Spilled::len).sum::<usize>() as u64;
                prop_assert!(usage(&files).1 <= live + 2 * SMALL_SEGMENT);
            }
        }
    }

    #[test]
    fn ten_thousand_bodies_as_large_as_a_segment_share_under_a_hundred_descriptors() {
        let mut files = files();
        let held: Vec<_> =
            (0..10_000).map(|_| files.reserve(SMALL_SEGMENT as usize).unwrap()).collect();
        assert!(usage(&files).0 < 100, "{:?}", usage(&files));
        drop(held);
        assert_eq!(usage(&files), (0, 0));
    }

    #[tokio::test]
    async fn small_and_large_bodies_are_read_back() {
        let mut files = files();
        for size in [1, MAPPED_FROM - 1, MAPPED_FROM, 2 * READ_STEP + 1] {
            let body: Vec<_> = (0..size).map(|at| (at % 251) as u8).collect();
            assert_eq!(spill(&mut files, &body).read().await.unwrap(), body);
        }
    }

    #[test]
    fn a_pretended_body_is_read_at_once_and_without_a_runtime() {
        let read = futures::FutureExt::now_or_never(Spilled::pretend(3).read());
        assert_eq!(read.unwrap().unwrap(), [0, 0, 0].as_slice());
    }
}
