add_library(gpufuse-fusion STATIC
  anchors.c buffers.c demands.c lifetimes.c overlaps.c plan.c siblings.c traversal.c)
target_link_libraries(gpufuse-fusion PUBLIC gpufuse-graph)
