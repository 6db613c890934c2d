#![no_main]

ferrow_fuzz::target!(ferrow_cli::fuzz);
