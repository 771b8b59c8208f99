"""One file per op: its public function, its signature, and the names of its kernels."""
