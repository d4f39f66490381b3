add_library(gpufuse-graph STATIC
  operators/convolution.c
  operators/lower.c
  operators/norms.c
  operators/operands.c
  operators/pointwise.c
  operators/pooling.c
  operators/products.c
  operators/reductions.c
  operators/resize.c
  operators/scatters.c
  operators/shapes.c
  operators/sliding.c
  operators/table.c
  operators/views.c
  primitives/attend.c
  primitives/compute.c
  primitives/contract.c
  primitives/fold.c
  primitives/formula.c
  primitives/match.c
  primitives/node.c
  primitives/order.c
  primitives/reduce.c
  primitives/scalar.c
  primitives/scatter.c
  primitives/tensor.c
  support/arena.c
  support/dictionary.c
  sizes/algebra.c
  sizes/figures.c
  sizes/guard.c
  sizes/layout.c
  sizes/polynomial.c
  sizes/shape.c
  sizes/size.c
  workload/attributes.c
  workload/dimensions.c
  workload/document.c
  workload/load.c
  workload/operation.c
  workload/signature.c)
target_link_libraries(gpufuse-graph PUBLIC gpufuse-proto m)
# Structs are written with their first few fields in order, and the rest by name or not at all.
target_compile_options(gpufuse-graph PUBLIC -Wno-missing-field-initializers)
