(function_declaration name: (_) @name) @func
(generator_function_declaration name: (_) @name) @func
(function_expression name: (_) @name) @func
(class_declaration name: (_) @name) @class
(class name: (_) @name) @class
(method_definition name: (_) @name) @method
(class_body (_ [(property_identifier) (private_property_identifier)] @name value: [(arrow_function) (function_expression)]) @method)
(variable_declarator name: (identifier) @name value: [(arrow_function) (function_expression) (generator_function)]) @func
(assignment_expression left: [(identifier) (member_expression)] @name right: [(arrow_function) (function_expression)]) @func
(assignment_expression left: (member_expression object: (member_expression property: (_) @_via)) @name (#eq? @_via "prototype")) @method
(pair key: [(property_identifier) @name (string (string_fragment) @name)] value: [(arrow_function) (function_expression)]) @method
; a name for what a function gives when it is called on the spot, as modules and old classes are made
(variable_declarator name: (identifier) @name value: [
  (parenthesized_expression (call_expression function: (function_expression)))
  (call_expression function: (parenthesized_expression [(arrow_function) (function_expression)]))]) @func
(assignment_expression left: [(identifier) (member_expression)] @name right: [
  (parenthesized_expression (call_expression function: (function_expression)))
  (call_expression function: (parenthesized_expression [(arrow_function) (function_expression)]))]) @func
(variable_declarator name: (identifier) @name) @var
[(arrow_function) (function_expression)] @body
