#![no_main]

ferrow_fuzz::target!(ferrow_wire::fuzz::records);
