# What a wheel holds beside its Python sources.
foreach(library gpufuse-client gpufuse-import)
  install(PROGRAMS $<TARGET_FILE:${library}> RENAME lib${library}.so
    DESTINATION gpufuse COMPONENT python)
endforeach()
if(ONNXRUNTIME_INCLUDE_DIR)
  install(PROGRAMS $<TARGET_FILE:gpufuse-onnxruntime> DESTINATION gpufuse COMPONENT python)
endif()
if(GPUFUSE_DAEMON)
  install(TARGETS gpufused gpufusectl gpufuse-zip DESTINATION gpufuse_programs COMPONENT python)
endif()
