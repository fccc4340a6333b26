#![cfg_attr(fuzzing, no_main)]

millrace_fuzz::target!(nfs);
