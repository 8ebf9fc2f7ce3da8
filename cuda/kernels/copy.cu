// The copy family: every collective that does not reduce, and messages.

#include "move.cuh"

KERNEL(copy) {
  Job{enter(launch)}.each_tile<COPY_TILE>([](Task task, u64 start, u32 bytes, u32 misalignment) {
    move(task.input(0) + start, bytes, misalignment, task.outputs(), [&](u32 i) { return task.output(i) + start; });
  });
  finish(launch);
}
