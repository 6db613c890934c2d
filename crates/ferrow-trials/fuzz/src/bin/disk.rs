#![no_main]

ferrow_fuzz::target!(ferrow_cache::fuzz::disk);
