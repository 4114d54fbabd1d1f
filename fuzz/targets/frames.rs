#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| rabbit_listener::fuzzing::frames(input));
