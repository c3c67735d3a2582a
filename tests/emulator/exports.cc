// What the tests call through ctypes. The rest is the extension's own module.

#include "scheduler.h"

extern "C" __attribute__((visibility("default"))) void SetReversed(bool reversed) {
  emulator::SetReversed(reversed);
}

extern "C" __attribute__((visibility("default"))) void SetHopper(bool is_hopper) {
  emulator::SetHopper(is_hopper);
}
