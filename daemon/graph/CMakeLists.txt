add_library(gpufuse-graph STATIC
  arena.c attend.c attributes.c compute.c contract.c dimensions.c document.c fold.c formula.c
  layout.c load.c lower.c map.c match.c node.c operands.c operation.c reduce.c scalar.c
  signature.c sliding.c target.c tensor.c
  operators/convolution.c operators/norms.c operators/pointwise.c operators/pooling.c
  operators/products.c operators/reductions.c operators/resize.c operators/shapes.c
  operators/views.c)
target_link_libraries(gpufuse-graph PUBLIC gpufuse-proto m)
# Structs are written with their first few fields in order, and the rest by name or not at all.
target_compile_options(gpufuse-graph PUBLIC -Wno-missing-field-initializers)
