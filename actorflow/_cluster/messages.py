"""What the nodes of one job say to each other, beside what any two peers do."""

# From the node that owns a call to the node that runs it: RUN and CANCEL of `peer`, and these.
FILES, MODULES, CLOSE, WANT = range(32, 36)
# The other way: RESULT of `peer`, and these.
REPORT, RETURNED, EXPIRED, REFUSED, DIED, GONE = range(40, 46)
