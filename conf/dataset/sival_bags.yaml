_target_: milgpu.fetch
name: sival_bags
positive: ajaxorange
negative: candlewithholder
