add_library(gpufuse-fusion STATIC
  anchors.c
  buffers.c
  lifetimes.c
  overlaps.c
  plan.c
  siblings.c
  storage.c
  traversal.c)
target_link_libraries(gpufuse-fusion PUBLIC gpufuse-graph)
