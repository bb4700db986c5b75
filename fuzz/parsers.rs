//! `RUSTC_BOOTSTRAP=1 cargo fuzz run --sanitizer none parsers`

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| coordq::parse_as_everything(data));
