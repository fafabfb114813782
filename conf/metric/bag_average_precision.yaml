name: bag_average_precision
