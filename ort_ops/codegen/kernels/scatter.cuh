// Updates of single elements, at places that other threads may update too.

// Combines `value` with what is at `to`, as one step.
template <class Fold, class T> DEVICE void combine(T* to, T value) {
  const auto combined = [&](T old) {
    if constexpr (is_narrow<T>) return narrow<T, false>(Fold::apply(widen(old), widen(value)));
    else return Fold::apply(old, value);
  };
#ifdef __CUDA_ARCH__
  if constexpr (same<Fold, Fold_add> && same<T, f16>) {
    asm volatile("red.global.add.noftz.f16 [%0], %1;" ::"l"(to), "h"(value.bits) : "memory");
  } else if constexpr (same<Fold, Fold_add> && is_real<T>) {
    atomicAdd(to, value);
  } else if constexpr (same<Fold, Fold_add> && sizeof(T) >= 4) {
    atomicAdd((Bits<T>*)to, to_bits(value));
  } else {
    for (Bits<T> old = *(volatile Bits<T>*)to;;) {
      const Bits<T> wanted = to_bits(combined(from_bits<T>(old)));
      if (wanted == old) break;
      Bits<T> found;
      if constexpr (sizeof(T) == 2) {
        asm volatile("atom.global.cas.b16 %0, [%1], %2, %3;" : "=h"(found) : "l"(to), "h"(old), "h"(wanted) : "memory");
      } else {
        found = atomicCAS((Bits<T>*)to, old, wanted);
      }
      if (found == old) break;
      old = found;
    }
  }
#else
  *to = combined(*to);
#endif
}
