//! Runs statements in order: those of the top level, of a function's body, and of each turn of a `for`.

use rustc_hash::FxHashSet;
use tenweft_abi::{Error, Result, count};
use tenweft_topi::table::Argument as Value;

use crate::Graph;
use crate::scope::{Meaning, Scope};
use crate::syntax::{Expression, Loop, Name, NodeKind, Statement};

impl<'a> Scope<'a> {
    /// Runs the whole program.
    pub fn run(&mut self) -> Result<Graph> {
        // Declarations are run first, since one may follow the statements that read it.
        let syntax = self.syntax;
        for declaration in syntax.declarations() {
            self.name_sizes(declaration);
        }
        // A declared shape may use the constants that need no tensor.
        let mut later_statements = Vec::new();
        for statement in &syntax.statements {
            match statement {
                Statement::Constant(_, value) if self.needs_only_constants(value) => self.run_statement(statement)?,
                _ => later_statements.push(statement),
            }
        }
        for declaration in syntax.declarations() {
            self.declare(declaration)?;
        }
        for statement in later_statements {
            self.run_statement(statement)?;
        }
        self.finish(syntax.output_names())
    }

    /// Whether the expression reads only names that have a meaning already, and calls no function of the program.
    fn needs_only_constants(&self, expression: &Expression) -> bool {
        self.syntax.nodes[expression.clone()].iter().all(|node| match &node.kind {
            NodeKind::Name(name) | NodeKind::Read(name, _) => self.is_defined(&name.text),
            NodeKind::Call(name, _) => !self.syntax.functions.contains_key(&name.text),
            _ => true,
        })
    }

    pub fn run_statement(&mut self, statement: &'a Statement) -> Result<()> {
        match statement {
            Statement::Declaration(_) | Statement::Output(_) => Ok(()),
            Statement::Member(path, stated_type) => self.declare_member(path, stated_type),
            Statement::Operator(names, value) => self.assign(names, value, !self.expansion.is_in_braces()),
            Statement::Constant(names, value) => self.assign(names, value, false),
            Statement::Loop(repeated) => self.run_loop(repeated),
            Statement::Index(formula) => {
                let tensor = self.index_statement(formula)?;
                if !statement.is_scatter() {
                    self.check_is_new(&formula.name)?;
                }
                self.define(&formula.name, Meaning::Value(tensor.into()))
            }
        }
    }

    /// Runs `names = value`. With `makes_tensors`, a number becomes a tensor, and each element of a list needs a name.
    fn assign(&mut self, names: &'a [Name], value: &Expression, makes_tensors: bool) -> Result<()> {
        let span = self.syntax.span(value);
        let values = match (self.meaning_of_expression(value, None)?, names) {
            // `grad` gives a list even for one tensor.
            (Meaning::Value(Value::List(elements)), _) if matches!(elements[..], [Value::Tensor(_)]) => elements,
            (Meaning::Value(value), [_]) if !makes_tensors => vec![value],
            (Meaning::Group(group), [name]) => {
                self.check_is_new(name)?;
                return self.define(name, Meaning::Group(group));
            }
            (other, _) => self.value_of(other).map_err(|error| error.with_span(span.clone()))?.into_items(),
        };
        if values.len() != names.len() {
            let given = count(values.len(), "value");
            let wanted = count(names.len(), "name");
            let error = Error::invalid(format!("this gives {given}, but is assigned to {wanted}")).with_span(span);
            return Err(if names.len() == 1 {
                error.help("write a name for each value, or `const` first to name the whole list")
            } else {
                error
            });
        }
        for (name, mut value) in names.iter().zip(values) {
            if makes_tensors {
                value = value.into_tensor().map_err(|error| error.with_span(span.clone()))?.into();
            }
            self.check_is_new(name)?;
            self.define(name, Meaning::Value(value))?;
        }
        Ok(())
    }

    /// Runs the body of a `for` once for each element of its list.
    fn run_loop(&mut self, repeated: &'a Loop) -> Result<()> {
        let Loop { variable, elements, body } = repeated;
        let span = self.syntax.span(elements);
        let values = match self.evaluate(elements, None)? {
            Value::List(values) => values,
            other => {
                let advice = "to repeat statements 12 times, write `for i in range(12)`";
                return Err(other.unexpected("a list").help(advice).with_span(span));
            }
        };
        let hidden = self.frame().names.remove(variable.text.as_str());
        let turn_count = values.len();
        let outer_suffix = self.frame().suffix.clone();
        for (turn, value) in values.into_iter().enumerate() {
            // The stages of the last turn outlive the loop, perhaps as outputs, so they keep their plain names.
            let is_last = turn + 1 == turn_count;
            self.frame().suffix = if is_last { outer_suffix.clone() } else { format!("{outer_suffix}.{turn}") };
            self.expansion.enter().map_err(|error| error.with_span(span.clone()))?;
            self.define(variable, Meaning::Value(value))?;
            let outcome = body.iter().try_for_each(|statement| self.run_statement(statement));
            self.expansion.leave(outcome, &span, || format!("in turn {turn} of the loop, counted from 0"))?;
        }
        // The variable ends with its loop, so that a later index statement may have an axis of that name.
        match hidden {
            Some(meaning) => self.frame().names.insert(&variable.text, meaning),
            None => self.frame().names.remove(variable.text.as_str()),
        };
        Ok(())
    }

    fn finish(&mut self, output_names: Vec<&'a Name>) -> Result<Graph> {
        if output_names.is_empty() {
            return Err(Error::invalid("the program has no output").help("write a statement, such as `y = relu(x)`"));
        }
        let mut seen = FxHashSet::default();
        let mut outputs = Vec::new();
        let mut exported_names = Vec::new();
        for name in &output_names {
            if !seen.insert(&name.text) {
                return Err(name.fault("is listed as an output twice"));
            }
            let tensor = self.tensor(name)?.named(&name.text);
            // After `b = a`, libraries have always called the output `a`, and programs that link them depend on that.
            let exported_name = if self.is_known_by_its_name(&tensor) { tensor.name() } else { &name.text };
            exported_names.push(exported_name.to_owned());
            outputs.push(tensor);
        }
        Ok(Graph {
            inputs: std::mem::take(&mut self.inputs.inputs),
            params: std::mem::take(&mut self.inputs.params),
            outputs,
            output_names: output_names.iter().map(|name| name.text.clone()).collect(),
            exported_names,
        })
    }
}
