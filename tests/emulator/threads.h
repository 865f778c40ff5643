#pragma once

using Kernel = void (*)(long long* table);

struct Launch {
  Kernel kernel;
  long long* table;
  unsigned blocks, tables, threads, shared_bytes;
};

// Runs every block, one after another. Returns what went wrong, or null.
const char* run(const Launch& launch, bool reversed);
