_target_: milgpu.fetch
name: sival
positive: ajaxorange
negative: candlewithholder
