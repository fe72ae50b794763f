// Software prefetch.
#pragma once

#include "work.h"

// Whether it helps a loop over several streams. Intel's own prefetcher stops at the end of every
// page. AMD's is only slowed down by ours, unless a single stream leaves the memory idle.
#ifdef __x86_64__
inline const bool kPrefetches = (__builtin_cpu_init(), __builtin_cpu_is("intel"));
#else
constexpr bool kPrefetches = false;
#endif

constexpr int kPrefetchDistance = 2048;  // Bytes.

INLINE void prefetch(const void* data, int bytes, bool helps = kPrefetches) {
  if (!helps) return;
  const char* first = static_cast<const char*>(data);
  for (int line = 0; line < bytes; line += 64) __builtin_prefetch(first + line);
}

INLINE void prefetch_ahead(const void* data, int bytes, bool helps = kPrefetches) {
  prefetch(static_cast<const char*>(data) + kPrefetchDistance, bytes, helps);
}
