; inherits javascript
(abstract_class_declaration name: (_) @name) @class
(interface_declaration name: (_) @name) @iface
(type_alias_declaration name: (_) @name) @type
(enum_declaration name: (_) @name) @enum
(enum_body [(property_identifier) @name (enum_assignment name: (_) @name)] @const)
(internal_module name: (_) @name) @module
(module name: (identifier) @name) @module
(function_signature name: (_) @name) @decl
(method_signature name: (_) @name) @decl
(abstract_method_signature name: (_) @name) @decl
