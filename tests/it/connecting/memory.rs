//! A connection that has ended leaves nothing on the heap.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use harness::{Proxy, eventually};

use crate::{support::connect, telemetry::process::own_process};

static IN_USE: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: each call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        IN_USE.fetch_add(layout.size(), Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        unsafe { System.dealloc(block, layout) }
    }
}

async fn lose_a_connection_under_calls(url: &str) {
    let proxy = Proxy::start(url);
    let broker = connect(proxy.url()).await;
    let stalled = proxy.stall_before("channel.open");
    let calls = futures::future::join_all((0..5).map(|_| broker.queue_info("q")));
    let (answers, ()) = tokio::join!(calls, async {
        stalled.fired().await;
        proxy.cut();
    });
    assert!(answers.iter().all(Result::is_err));
    broker.close().await;
}

#[tokio::test]
async fn a_connection_that_dies_with_calls_in_flight_is_freed() {
    const LOSSES: usize = 30;
    let Some(url) = own_process().await else { return };
    // The first fills what a process allocates once.
    lose_a_connection_under_calls(&url).await;
    let before = IN_USE.load(Relaxed);
    for _ in 0..LOSSES {
        lose_a_connection_under_calls(&url).await;
    }
    // What lapin holds for one connection is several times this.
    let freed = || async { IN_USE.load(Relaxed) < before + LOSSES * 2000 };
    eventually("the heap is back to its size", freed).await;
}
