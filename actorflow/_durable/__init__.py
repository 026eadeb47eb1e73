"""Durable actors: one live instance for each class and key, whose state is committed before each reply.

A handle (`classes`) makes an `Invocation` (`invocations`). The `CallRouter` (`router`) passes it to the node's
`ActivationTable` (`activation_table`), which gives it to the actor's `Activation` (`activation`). That runs the method
(`instance`) and commits the state (`state`), or posts the call to the store's `Inbox` (`inbox`) if another node has the
actor. `PendingCalls` (`pending`) answers the caller. `inner_calls`, `call_records` and `retries` make it safe to repeat
a keyed call that calls other actors.
"""
