# The log is not opened until the job has its folder, and a full disk does not end in tracebacks.
defaults: [default, _self_]
handlers:
  file:
    class: milgpu.cli.lifecycle.LogFile
    delay: true
loggers: # these libraries report their routine work
  fontTools: {level: WARNING}
  httpx: {level: WARNING}
  httpx2: {level: WARNING}
  matplotlib: {level: WARNING}
  numexpr: {level: WARNING}
