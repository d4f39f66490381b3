add_library(gpufuse-fusion STATIC
  anchors.c
  buffers.c
  bulk.c
    carried.c
  classes.c
  dump.c
  heirs.c
  invariants.c
  lifetimes.c
  lowering.c
  overlaps.c
  plan.c
  request.c
  riders.c
  siblings.c
  storage.c
  traits.c
  traversal.c
  units.c)
set_source_files_properties(plan.c PROPERTIES
  COMPILE_DEFINITIONS GPUFUSE_CHECK_PASSES=$<BOOL:${GPUFUSE_CHECK_PASSES}>)
target_link_libraries(gpufuse-fusion PUBLIC gpufuse-graph)
