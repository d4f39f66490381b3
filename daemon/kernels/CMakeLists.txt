add_library(gpufuse-compiler STATIC
  access.c arithmetic.c attention.c attention_tensor.c code.c conversion.c evaluate.c explain.c
  factor.c functions.c hopper.c index.c index_text.c kernel.c map.c product.c product_cpu.c
  product_portable.c product_tensor.c reduce.c scan.c schedule.c team.c tensor_step.c
  tensor_tile.c total.c value.c)
target_link_libraries(gpufuse-compiler PUBLIC gpufuse-fusion)
