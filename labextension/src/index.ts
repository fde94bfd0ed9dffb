import {
  ILayoutRestorer,
  JupyterFrontEnd,
  JupyterFrontEndPlugin
} from '@jupyterlab/application';
import { ICommandPalette, WidgetTracker } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';

import { addCommands, Command } from './commands';
import { DashboardTab } from './dashboard';
import { Model } from './model';
import { Sidebar } from './sidebar';

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null
): void {
  const model = new Model();
  model.notebookOf = kernel =>
    Array.from(app.serviceManager.sessions.running()).find(
      session => session.kernel?.id === kernel
    )?.path;
  const tabs = new WidgetTracker<DashboardTab>({ namespace: 'dtf' });
  addCommands(app, model, notebooks, tabs);
  for (const command of Object.values(Command)) {
    palette?.addItem({ command, category: 'TensorFlow on Dask' });
  }

  const sidebar = new Sidebar({ model, commands: app.commands });
  app.shell.add(sidebar, 'left', { rank: 250 });
  restorer?.add(sidebar, sidebar.id);
  void restorer?.restore(tabs, {
    command: Command.dashboard,
    name: () => 'dashboard'
  });

  const follow = () => {
    const panel = notebooks.currentWidget;
    model.follow(panel && (panel.sessionContext.session?.kernel?.id ?? ''));
  };
  notebooks.currentChanged.connect(follow);
  notebooks.widgetAdded.connect((_, panel) => {
    panel.sessionContext.kernelChanged.connect(follow);
    // Coming back from the sidebar changes no current widget.
    panel.node.addEventListener('pointerdown', follow);
  });
  follow();
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'dtf-lab:sidebar',
  description: 'Start, watch and stop TensorFlow clusters on Dask.',
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, ILayoutRestorer],
  activate
};

export default plugin;
