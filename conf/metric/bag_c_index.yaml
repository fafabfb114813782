name: bag_c_index
