# jaxlstm._onednn. It is a module of its own, so that a missing libdnnl costs nothing else.

if(NOT JAXLSTM_ONEDNN)
  return()
endif()

# The user's own oneDNN (dnnl_ROOT or dnnl_DIR) comes before the wheel's.
if(NOT dnnl_ROOT AND NOT dnnl_DIR)
  ask_python(wheel_dir "from importlib.metadata import files; print(*(f.locate().resolve().parent for f in files('onednn-devel-cpu-gomp') if f.name == 'dnnl-config.cmake'))")
  if(wheel_dir)
    set(dnnl_DIR "${wheel_dir}")
  endif()
endif()

if(JAXLSTM_ONEDNN STREQUAL "AUTO")
  find_package(dnnl 3 CONFIG)
else()
  find_package(dnnl 3 CONFIG REQUIRED)
endif()

if(dnnl_FOUND)
  add_module(_onednn ffi/onednn/lstm.cc ffi/onednn/lstm_handlers.cc ffi/onednn/module.cc
    ffi/onednn/softmax.cc ffi/onednn/softmax_handlers.cc)
  target_link_libraries(_onednn PRIVATE DNNL::dnnl)
  # The wheel's folder is gone after an isolated build, so Python finds that library instead.
  if(NOT wheel_dir)
    set_target_properties(_onednn PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
endif()
