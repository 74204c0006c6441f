"""Ferry beside doing the same by hand, in one run, through a real sshd."""
