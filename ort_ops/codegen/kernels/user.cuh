// Calls a user's kernel, whose source follows the entry point, so that its macros change nothing of ours.

template <class... Given> DEVICE void call_users_kernel(Given... given);

namespace user {

// A 16-bit float that computes as a float, and rounds when it is assigned.
template <class Stored> struct Float16 {
  Stored stored;
  Float16() = default;
  DEVICE Float16(f32 x) : stored(narrow<Stored, false>(x)) {}
  DEVICE operator f32() const { return widen(stored); }
};
typedef Float16<f16> half;
typedef Float16<bf16> bfloat16;

}  // namespace user
