name: instance_c_index
