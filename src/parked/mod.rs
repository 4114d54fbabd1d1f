//! Lists, replays and purges parked messages.
